"""The same tests, unchanged, on every backend."""

import warnings

import pytest

import curry_train as curry
from conformance.backends import BUILDERS

pytestmark = pytest.mark.parametrize("build", BUILDERS)


def only(parts, *names):
    return {name: parts[name] for name in (*names, "params") if name in parts}


def test_a_healthy_model_passes_after_a_real_look(build):
    result = curry.run_preflight(**build())
    assert (result, result.warnings) == ([], [])
    passed = {check.name for check in result.report.checks if check.status == "passed"}
    assert {
        "gradient-cut",
        "initial-loss",
        "output-shape",
        "dropout-in-eval",
        "samples-mixed",
        "optimizer-misses-parameter",
    } <= passed


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [
        ("softmax", "softmax-before-cross-entropy", "softmax"),
        ("cut", "gradient-cut", '"cut"'),
        ("dropout", "dropout-in-eval", '"drop"'),
        ("confident", "initial-loss", None),
        ("broadcast", "loss-broadcast", "** 2"),
        ("missed", "optimizer-misses-parameter", None),
        ("mixed", "samples-mixed", "reshape"),
    ],
)
def test_the_same_fault_has_the_same_code(build, fault, code, line):
    (error,) = curry.run_preflight(**build(fault))
    assert (error.code, bool(error.message), bool(error.remediation)) == (code, True, True)
    assert line is None or line in error.finding.at.text


def test_an_assert_raises_its_error(build):
    with pytest.raises(curry.PreflightError, match="encoder") as raised:
        curry.assert_grad_flows_to_inputs(**only(build("cut"), "model", "dummy_batch", "loss_fn"))
    assert raised.value.where == "encoder"


def test_the_batch_axis_must_survive(build):
    with pytest.raises(curry.PreflightError, match="batch axis"):
        curry.assert_input_shape_contract(**only(build("pooled"), "model", "dummy_batch"))


def test_a_declared_shape_is_held(build):
    parts = only(build(), "model", "dummy_batch")
    with warnings.catch_warnings(action="error", category=curry.PreflightSkipped):
        curry.assert_input_shape_contract(**parts, output_shape="batch 5")
    with pytest.raises(curry.PreflightError, match="6 is expected"):
        curry.assert_input_shape_contract(**parts, output_shape=(None, 6))


def test_an_assert_without_a_batch_says_that_it_did_not_look(build):
    with pytest.warns(curry.PreflightSkipped, match="dummy_batch"):
        curry.assert_init_loss_is_reasonable(**only(build(), "model", "loss_fn"))


def test_a_batch_that_crashes_is_an_error(build):
    parts = build()
    x, y = parts["dummy_batch"]
    assert [error.code for error in curry.run_preflight(**parts | {"dummy_batch": (x[:, :7], y)})] == [
        "wrong-dimension"
    ]


def test_overfitting_one_batch(build):
    with warnings.catch_warnings(action="error", category=curry.PreflightSkipped):
        curry.assert_overfits_single_batch(**build())
    with pytest.raises(curry.PreflightError, match="cannot-overfit"):
        curry.assert_overfits_single_batch(**build("slow"), steps=20)
