"""`handoff`: a tensor's three facts, asserted where it changes hands."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import local
from typing import Any, TypeVar

from curry_core.handoff.spec import Bindings, match_shape, parse_shape
from curry_core.handoff.triple import Triple, device_of, dtype_name
from curry_core.nested import is_array, leaves
from curry_core.patching import when_imported

T = TypeVar("T")
MAX_CACHED = 4096


class HandoffError(AssertionError):
    """H1 is a wrong dimension, H2 a wrong device or dtype."""

    def __init__(
        self, tag: str, expected: Triple, actual: Triple | None, hypothesis: str, problem: str, axis: int | None = None
    ) -> None:
        # `args` is set by `__new__`; torch.compile can't trace a call of the base class's `__init__`.
        self.tag, self.expected, self.actual = tag, expected, actual
        self.hypothesis, self.problem, self.axis = hypothesis, problem, axis

    def __str__(self) -> str:
        expected = " ".join(
            "any" if part is None else repr(part) if i == 0 else str(part) for i, part in enumerate(self.expected)
        )
        kind = "wrong dimension" if self.hypothesis == "H1" else "wrong device or dtype"
        return (
            f"{self.tag}: {self.problem} ({self.hypothesis}, {kind})\n  expected {expected}\n  actual   {self.actual}"
        )


class _State(local):
    bindings: Bindings | None = None


_state = _State()
_passed: dict[tuple, bool] = {}
listeners: list[Callable[[str, Any, Triple, HandoffError | None], None]] = []  # open surveys
_busy: list[None] = []  # one entry for each open scope or survey, in any thread


def _never() -> bool:
    return False


is_compiling: Callable[[], bool] = _never


def _learn_of_compiler(torch: Any) -> None:
    global is_compiling
    is_compiling = torch.compiler.is_dynamo_compiling


when_imported("torch", _learn_of_compiler)


def handoff(tag: str, t: T, *, shape: Any = None, dtype: Any = None, device: Any = None) -> T:
    """Return `t`, or raise `HandoffError`. `t` is a torch, JAX or NumPy array, or a dict or tuple of them.

    shape: a tuple, with `None` or -1 for any size and `...` for any axes; or named axes, `"batch seq 256"`.
        Names bind within the call, and across calls within `with curry.scope():`.
    dtype: an object or a name. device: likewise; "cuda" matches any CUDA device.
    """
    if is_compiling():
        check(tag, t, shape, dtype, device, _state.bindings if _state.bindings is not None else {})
        return t
    try:
        key: Any = (shape, dtype, device, t.shape, t.dtype, device is None or t.device)  # type: ignore[attr-defined]
        if key in _passed and not _busy:
            return t
    except (AttributeError, TypeError):  # a nest, a traced array, or a shape that can't be hashed
        key = None
    try:
        check(tag, t, shape, dtype, device, _state.bindings if _state.bindings is not None else {})
    except HandoffError as error:
        _tell(tag, t, error.expected, error)
        raise
    _tell(tag, t, Triple(shape, dtype, device), None)
    if key is not None and not _busy:
        if len(_passed) >= MAX_CACHED:
            _passed.clear()
        _passed[key] = True
    return t


def _tell(tag: str, t: Any, expected: Triple, error: HandoffError | None) -> None:
    for listener in listeners:
        listener(tag, t, expected, error)


def check(tag: str, t: Any, shape: Any, dtype: Any, device: Any, bindings: Bindings) -> None:
    if not is_array(t):
        return _check_nest(tag, t, shape, dtype, device, bindings)
    problem = None if shape is None else match_shape(parse_shape(shape), tuple(t.shape), bindings, tag)
    actual_dtype = dtype_name(t.dtype)
    if problem:
        hypothesis, text = "H1", problem.text
    elif dtype is not None and actual_dtype != dtype_name(dtype):
        hypothesis, text = "H2", f"the dtype is {actual_dtype}, not {dtype_name(dtype)}"
    elif device is not None and not _is_on(device_of(t), device):
        hypothesis, text = "H2", f"the device is {device_of(t)}, not {device}"
    else:
        return
    expected = Triple(shape, None if dtype is None else dtype_name(dtype), None if device is None else str(device))  # type: ignore[arg-type]
    actual = Triple(tuple(t.shape), actual_dtype, device_of(t))
    raise HandoffError(tag, expected, actual, hypothesis, text, problem.axis if problem else None)


def _check_nest(tag: str, nest: Any, shape: Any, dtype: Any, device: Any, bindings: Bindings) -> None:
    """Each expectation is one for all members, or a dict or tuple with one for each."""
    if not isinstance(nest, Mapping | tuple | list) or not any([is_array(leaf) for _, leaf in leaves(nest)]):
        raise HandoffError(tag, Triple(shape, dtype, device), None, "H2", f"a {type(nest).__name__} holds no array")
    keys = list(nest) if isinstance(nest, Mapping) else list(range(len(nest)))
    many_shapes = isinstance(shape, tuple | list) and any(
        [isinstance(item, tuple | list) or (isinstance(item, str) and " " in item) for item in shape]
    )
    each = []
    for expected, many in (
        (shape, many_shapes),
        (dtype, isinstance(dtype, tuple | list)),
        (device, isinstance(device, tuple | list)),
    ):
        table = (
            dict(enumerate(expected))
            if many
            else expected
            if isinstance(expected, Mapping)
            else dict.fromkeys(keys, expected)
        )
        if missing := [key for key in table if key not in keys]:
            raise HandoffError(tag, Triple(shape, dtype, device), None, "H1", f"it has no member {missing[0]!r}")
        each.append(table)
    for key in keys:
        if any([is_array(leaf) for _, leaf in leaves(nest[key])]) or (isinstance(shape, Mapping) and key in shape):
            check(f"{tag}[{key!r}]", nest[key], each[0].get(key), each[1].get(key), each[2].get(key), bindings)


def _is_on(actual: str | None, device: Any) -> bool:
    if actual is None:
        return True  # traced by JAX: it has no device yet
    wanted = f"cuda:{device}" if isinstance(device, int) else str(device).lower().replace("gpu", "cuda")
    wanted = "cpu:0" if wanted.startswith(("tfrt_cpu_0", "cpudevice(id=0")) else wanted
    return wanted in (actual, actual.partition(":")[0]) or (actual == "cpu" and wanted == "cpu:0")


@contextmanager
def scope(**sizes: int) -> Iterator[None]:
    """Named axes bind across the handoffs inside. A nested scope starts from its parent's, and leaves them alone."""
    outer = _state.bindings
    _state.bindings = {**(outer or {}), **{name: (size, "the scope") for name, size in sizes.items()}}
    tracks = not is_compiling()
    if tracks:
        _busy.append(None)
    try:
        yield
    finally:
        _state.bindings = outer
        if tracks:
            _busy.pop()


@contextmanager
def listening(listener: Callable[[str, Any, Triple, HandoffError | None], None]) -> Iterator[None]:
    listeners.append(listener)
    _busy.append(None)
    try:
        yield
    finally:
        listeners.remove(listener)
        _busy.pop()
