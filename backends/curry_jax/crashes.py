"""What a JAX error's traceback says about the operation that failed."""

import re
import traceback
from types import FrameType
from typing import Any

import jax

from curry_core.handoff.crash import Crash
from curry_core.preflight.facts import Parameter
from curry_core.source import Location, is_user_file
from curry_core.trace import Kind, Op, Value
from curry_jax import private
from curry_jax.arrays import is_array, is_key, triple

_LIBRARIES = re.compile(r"[/\\](jax|flax|optax|equinox|chex)[/\\]")
_KINDS = {
    Kind.MATMUL: r"dot_general|matmul|Dense|Linear",
    Kind.CONVOLUTION: r"[cC]onv",
    Kind.CROSS_ENTROPY: r"cross_entropy",
    Kind.REGRESSION: r"squared_error|l2_loss|huber",
    Kind.EMBEDDING: r"Embed|[iI]ndexer|take",
    Kind.RESHAPE: r"reshape",
    Kind.ARITHMETIC: r"broadcasting",
}


def _failed_call(error: BaseException) -> tuple[Location | None, list[FrameType]]:
    """The user's last line, and the library's frames below it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    last = max((i for i, (frame, _) in enumerate(frames) if is_user_file(frame.f_code.co_filename)), default=-1)
    at = Location(frames[last][0].f_code.co_filename, frames[last][1]) if last >= 0 else None
    return at, [frame for frame, _ in frames[last + 1 :] if _LIBRARIES.search(frame.f_code.co_filename)]


def _arguments(frame: FrameType) -> list[Any]:
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]
    values: list[Any] = [frame.f_locals.get(name) for name in names]
    flat = [item for value in values for item in (value if type(value) in (tuple, list) else [value])]
    return list({id(v): private.unbatched(v) for v in flat if is_array(v) and not is_key(v)}.values())


def _layer_frame(frames: list[FrameType]) -> FrameType | None:
    layers = [f for f in frames if re.fullmatch(r"(Dense|Linear|_?Conv|Embed)\w*\.__call__", f.f_code.co_qualname)]
    return layers[-1] if layers else None


def operands_of(error: BaseException) -> list[Any]:
    frames = _failed_call(error)[1]
    layer = _layer_frame(frames)
    return next(filter(None, map(_arguments, [layer] if layer else frames)), [])[:4]


def crash_of(error: BaseException, operands: list[Any], known: dict[int, Value] | None = None) -> Crash | None:
    """`known` has, by position, the operands whose history was traced."""
    at, frames = _failed_call(error)
    if isinstance(error, jax.errors.UnexpectedTracerError):
        made = re.search(r"created on line (.+?):(\d+)", str(error))
        cause = (
            "a traced value leaves its transform here",
            "return it from the transformed function, rather than storing it outside",
            Location(made[1], int(made[2])) if made else at,
        )
        return Crash(error, Op(Kind.OTHER, "a later use", (), at), known_cause=cause)
    if not frames or not operands or isinstance(error, jax.errors.JAXTypeError | KeyError | AttributeError):
        return None
    values = [(known or {}).get(index) or Value(triple(operand)) for index, operand in enumerate(operands)]
    layer = _layer_frame(frames)
    name = (layer or frames[0]).f_code.co_qualname.removesuffix(".__call__")
    name = str(error).split()[0] if "<locals>" in name and str(error) else name
    kind = next(
        (kind for text in (name, str(error)) for kind, pattern in _KINDS.items() if re.search(pattern, text)),
        Kind.OTHER,
    )
    op = Op(kind, name, tuple(values), at)
    if layer and values[0].shape and kind is not Kind.EMBEDDING:
        sizes = [int(size) for size in re.findall(r"\((?:\d+, )*?(\d+), \d+\)", str(error))]
        width = getattr(layer.f_locals.get("self"), "in_features", None) or next(
            (s for s in sizes if s != values[0].shape[-1]), None
        )
        op.inputs += (
            (Value(triple(operands[0])._replace(shape=(width,)), parameter=Parameter("the layer's input width", ())),)
            if isinstance(width, int)
            else ()
        )
    return Crash(error, op)


def donated_crash(error: BaseException, donated_at: list[Location | None]) -> Crash | None:
    if not re.search(r"has been deleted|deleted or donated", str(error)):
        return None
    cause = (
        "this call donates an array that is used again later",
        "keep a copy (jax.tree.map(jnp.copy, ...)) or use the call's result; or don't donate that argument",
        donated_at[-1] if donated_at else None,
    )
    return Crash(error, Op(Kind.OTHER, "a later use", (), _failed_call(error)[0]), known_cause=cause)
