"""`@checked`: a wrapper generated for each function, which remembers the facts that have passed.

Generated code has no argument packing, and gives each function a code object of its own, which a compiler
needs in order to cache them apart.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from curry_contracts.annotations import ArrayContract, Contract
from curry_contracts.signature import AnnotationError, Signature
from curry_core.handoff import pin

F = TypeVar("F", bound=Callable)
MAX_CACHED = 4096

_TEMPLATE = """
{kind}def checked({parameters}):
    if _curry_pin.is_compiling():
        _curry_signature.check({arguments})
        _curry_result = {call}
        _curry_signature.check({arguments}, _curry_result)
        return _curry_result
    try:
        _curry_key = ({key})
        _curry_results = _curry_passed.get(_curry_key)
    except (AttributeError, TypeError):
        _curry_key = _curry_results = None
    if _curry_results is None:
        _curry_results = _curry_learn(_curry_key, {arguments})
    _curry_result = {call}
    try:
        _curry_key = ({result_key})
        if _curry_key in _curry_results:
            return _curry_result
    except (AttributeError, TypeError):
        _curry_key = None
    _curry_signature.check({arguments}, _curry_result)
    if _curry_key is not None and len(_curry_results) < 64:
        _curry_results.add(_curry_key)
    return _curry_result
"""


@overload
def checked(target: F, *, same_device: bool = True) -> F: ...
@overload
def checked(*, same_device: bool = True) -> Callable[[F], F]: ...
def checked(target: Any = None, *, same_device: bool = True) -> Any:
    """Check a function's, a method's or a dataclass's jaxtyping annotations at each call.

    A mismatch raises `HandoffError`. The arrays must share a device, unless `same_device` is false.
    """
    scope = dict(sys._getframe(1).f_locals)
    if target is None:
        return lambda target: _decorate(target, same_device, scope)
    return _decorate(target, same_device, scope)


def _decorate(target: Any, same_device: bool, scope: dict[str, Any]) -> Any:
    if isinstance(target, classmethod | staticmethod):
        return type(target)(_decorate(target.__func__, same_device, scope))
    if isinstance(target, property):
        return target.getter(_decorate(target.fget, same_device, scope))
    if isinstance(target, type):
        if not dataclasses.is_dataclass(target):
            raise TypeError("@checked goes above @dataclass, or on a class's methods")
        init = target.__init__  # type: ignore[misc]
        init.__annotations__ |= {f.name: f.type for f in dataclasses.fields(target) if f.name in init.__annotations__}
        scope = {**vars(sys.modules[target.__module__]), **scope, target.__name__: target}
        target.__init__ = _decorate(init, same_device, scope)  # type: ignore[misc, method-assign]
        return target
    try:
        return _wrap(target, Signature(target, same_device, scope))
    except AnnotationError as error:
        if not isinstance(error.__cause__, NameError):
            raise
    return _wrap_at_first_call(target, same_device, scope)


def _wrap_at_first_call(function: Callable, same_device: bool, scope: dict[str, Any]) -> Callable:
    """For an annotation that names something defined later, such as the method's own class."""
    resolved: list[Callable] = []

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not resolved:
            owners = {kind.__name__: kind for kind in type(args[0]).__mro__} if args else {}
            resolved.append(_wrap(function, Signature(function, same_device, owners | scope)))
        return resolved[0](*args, **kwargs)

    return wrapper


def facts_of(value: Any) -> Any:
    """A hashable stand-in for everything about a value that a contract can look at."""
    if hasattr(value, "shape"):
        return type(value), value.shape, value.dtype, getattr(value, "device", None)
    if isinstance(value, tuple | list):
        return type(value), *map(facts_of, value)
    return (dict, *value, *map(facts_of, value.values())) if isinstance(value, Mapping) else type(value)


def _key(name: str, contract: Contract | None, same_device: bool) -> str:
    if contract is None:
        return ""
    if not isinstance(contract, ArrayContract):
        return f"_curry_facts({name}), "
    return f"type({name}), {name}.shape, {name}.dtype, " + (f"{name}.device, " if same_device else "")


def _wrap(function: Callable, signature: Signature) -> Callable:
    passed: dict[tuple, set] = {}

    def learn(key: tuple | None, arguments: dict[str, Any]) -> set:
        signature.check(arguments)
        if len(passed) >= MAX_CACHED:
            passed.clear()
        return set() if key is None else passed.setdefault(key, set())

    parameters = list(signature.parameters.values())
    bare = inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in parameters])
    spelled: dict[Any, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*{0}",
        inspect.Parameter.VAR_KEYWORD: "**{0}",
        inspect.Parameter.KEYWORD_ONLY: "{0}={0}",
    }
    awaits = inspect.iscoroutinefunction(function)
    passed_on = ", ".join(spelled.get(p.kind, "{0}").format(p.name) for p in parameters)
    call = f"{'await ' * awaits}_curry_function({passed_on})"
    # With a single array there is no second device to differ from.
    devices = signature.same_device and len(signature.contracts) + (signature.result is not None) > 1
    source = _TEMPLATE.replace("type(", "_curry_type(").format(
        kind="async " * awaits,
        parameters=str(bare)[1:-1],
        arguments="{" + ", ".join(f"{p.name!r}: {p.name}" for p in parameters) + "}",
        call=call,
        key="".join(
            [
                *(_key(n, c, devices) for n, c in signature.contracts.items()),
                *(f"({e}), " for e in signature.expressions),
            ]
        ).replace("type(", "_curry_type("),
        result_key=_key("_curry_result", signature.result, devices).replace("type(", "_curry_type("),
    )
    names = {
        "pin": pin,
        "signature": signature,
        "passed": passed,
        "learn": learn,
        "function": function,
        "facts": facts_of,
        "type": type,
    }
    namespace: dict[str, Any] = {f"_curry_{name}": value for name, value in names.items()}
    exec(compile(source, f"<curry.checked {signature.name}>", "exec"), namespace)
    wrapper = namespace["checked"]
    defaults = [p for p in parameters if p.default is not p.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
    return functools.wraps(function)(wrapper)
