"""Contracts on NumPy arrays: no framework is needed."""

import subprocess
import sys

import jaxtyping
import numpy as np
import pytest
from beartype import beartype
from hypothesis import given, settings
from hypothesis import strategies as st

import curry_train as curry
from curry_core.handoff.spec import SpecError, match_shape, parse_shape

SINGLE = st.sampled_from(
    ["a", "b", "c", "2", "1", "#a", "#b", "#2", "_", "_x", "rows=a", "n=3", "a+1", "2*a", "{k}", "#a-1"]
)
MANY = st.sampled_from(["", "", "...", "*v", "*#v", "#*v", "*w", "*_"])
AXES = st.tuples(st.lists(SINGLE, max_size=2), MANY, st.lists(SINGLE, max_size=1)).map(
    lambda p: " ".join([*p[0], p[1], *p[2]])
)
ARRAYS = st.builds(
    np.zeros, st.lists(st.integers(1, 3), max_size=3), st.sampled_from(["float32", "float32", "float64", "int32"])
)
KINDS = st.sampled_from([jaxtyping.Shaped, jaxtyping.Shaped, jaxtyping.Num, jaxtyping.Float, jaxtyping.Float32])


def accepts(decorate, annotations, arrays):
    def function(first, x, y, k):
        return arrays[2]

    function.__annotations__ = dict(zip(["x", "y", "return"], annotations)) | {
        "first": jaxtyping.Shaped[np.ndarray, "a"]
    }
    try:
        checked = decorate(function)
        for _ in range(2):  # the second call takes the cached path
            checked(np.zeros(2), *arrays[:2], 2)
    except (curry.HandoffError, jaxtyping.TypeCheckError):
        return False
    return True


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(KINDS, AXES, ARRAYS), min_size=3, max_size=3), st.integers(0, 7))
def test_checked_agrees_with_jaxtyping(parts, loosened):
    # Loosening some of the three lets enough examples pass for both verdicts to be common.
    annotations = [
        jaxtyping.Shaped[np.ndarray, "*#v"] if loosened >> i & 1 else kind[np.ndarray, axes]
        for i, (kind, axes, _) in enumerate(parts)
    ]
    arrays = [array for *_, array in parts]
    assert accepts(curry.checked, annotations, arrays) == accepts(
        jaxtyping.jaxtyped(typechecker=beartype), annotations, arrays
    )


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.text("ab12 *#_.,=+-/(){}[]?'²\0", max_size=12), st.lists(st.integers(0, 3), max_size=3))
def test_any_text_is_a_shape_or_is_refused_clearly(text, shape):
    try:
        mismatch = match_shape(parse_shape(text), tuple(shape), {"a": (2, "here")}, "x")
    except SpecError as error:
        assert str(error)
    else:
        assert mismatch is None or mismatch.text


def test_an_unresolvable_annotation_is_an_error():
    @curry.checked
    def function(x: "Flaot[np.ndarray, 'a']"):
        pass

    with pytest.raises(TypeError, match="Flaot"):
        function(np.ones(1))


def test_handoff_returns_its_tensor_or_says_what_differs():
    x = np.ones((2, 3), "float32")
    assert curry.handoff("x", x, shape=(None, 3), dtype="torch.float32", device="cpu") is x
    with pytest.raises(curry.HandoffError) as raised:
        curry.handoff("x", x, shape=(..., 4))
    assert (raised.value.tag, raised.value.axis, raised.value.hypothesis, raised.value.actual) == (
        "x",
        1,
        "H1",
        ((2, 3), "float32", "cpu"),
    )
    for wrong in ({"dtype": np.int64}, {"device": "cuda"}):
        with pytest.raises(curry.HandoffError, match="H2"):
            curry.handoff("x", x, **wrong)


def test_names_bind_within_a_scope_only():
    for size in (2, 3):
        curry.handoff("free", np.ones(size), shape="batch")
    with curry.scope(), pytest.raises(curry.HandoffError, match="batch = 2, from first"):
        curry.handoff("first", np.ones(2), shape="batch")
        curry.handoff("second", np.ones(3), shape="batch")


def test_dicts_and_tuples():
    batch = {"x": np.ones((2, 3)), "y": np.ones(2, "int64")}
    assert curry.handoff("batch", batch, shape={"x": "b 3", "y": "b"}, dtype={"y": "int64"}) is batch
    with pytest.raises(curry.HandoffError, match=r"pair\[1\]"):
        curry.handoff("pair", (np.ones((2, 3)), np.ones(4)), shape=(("b", 3), ("b",)))


def test_it_checks_under_python_o():
    code = "import numpy, curry_train; curry_train.handoff('x', numpy.ones(2), shape=(3,))"
    assert "HandoffError" in subprocess.run([sys.executable, "-O", "-c", code], capture_output=True, text=True).stderr
