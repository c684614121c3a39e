"""The one shape matcher, for `handoff`, `@checked` and `output_shape=`. Its axis syntax is jaxtyping's."""

import ast
import operator
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

MAX_LENGTH = 1000

Bindings = dict[str, tuple[Any, str]]  # an axis's size, and what bound it


class Axis(NamedTuple):
    name: str | None = None
    size: int | None = None
    expression: str | None = None
    variadic: bool = False
    broadcasts: bool = False


class Mismatch(NamedTuple):
    axis: int | None  # None where the number of axes is wrong
    text: str


class SpecError(ValueError):
    """A shape that can't be read."""


def parse_shape(shape: Any) -> tuple[Axis, ...]:
    if isinstance(shape, str):
        return _parse_text(shape)
    axes: tuple[Axis, ...] = ()
    for item in shape:
        if item is None or item is Ellipsis or isinstance(item, str):
            axes += (
                (Axis(variadic=item is Ellipsis),)
                if not isinstance(item, str)
                else _parse_text("_" if item == "*" else item)
            )
        else:
            axes += (Axis() if isinstance(item, int) and item == -1 else Axis(size=item),)
    return _at_most_one_variadic(axes, shape)


def _parse_text(text: str) -> tuple[Axis, ...]:
    if len(text) > MAX_LENGTH:
        raise SpecError(f"a shape may be at most {MAX_LENGTH} characters long")
    return _at_most_one_variadic(tuple([_parse_axis(word) for word in text.split()]), text)


def _at_most_one_variadic(axes: tuple[Axis, ...], shape: Any) -> tuple[Axis, ...]:
    if sum([axis.variadic for axis in axes]) > 1:
        raise SpecError(f"{shape!r} has more than one axis that stands for any number of axes")
    return axes


def _parse_axis(word: str) -> Axis:
    if word == "...":
        return Axis(variadic=True)
    if "," in word and "(" not in word:
        raise SpecError(f"axes are separated by spaces, not commas: {word!r}")
    body, marks = word, ""
    while body[:1] in ("#", "*", "_", "?") or body.count("=") == 1:
        marks, body = (marks + body[0], body[1:]) if body[0] in "#*_?" else (marks, body.split("=")[1])
    variadic, broadcasts = "*" in marks, "#" in marks
    if "_" in marks or not body:
        return Axis(variadic=variadic)
    if body.isidentifier():
        return Axis(body, None, None, variadic, broadcasts)
    if variadic:
        raise SpecError(f"only a name can follow *: {word!r}")
    if body.isascii() and body.isdigit():
        return Axis(None, int(body), None, False, broadcasts)
    return Axis(None, None, body, False, broadcasts)


def match_shape(
    axes: tuple[Axis, ...], shape: tuple, bindings: Bindings, source: str, arguments: Mapping[str, Any] | None = None
) -> Mismatch | None:
    """Match a shape, adding what it binds to `bindings`."""
    stars = [i for i, axis in enumerate(axes) if axis.variadic]
    spare = len(shape) - len(axes)
    if spare < -1 if stars else spare != 0:
        wanted = f"at least {len(axes) - 1}" if stars else len(axes)
        return Mismatch(None, f"it has {len(shape)} axes, not {wanted}")
    for i, axis in enumerate(axes):
        if not axis.variadic:
            index = i + spare if stars and i > stars[0] else i
            if (problem := _match_axis(axis, shape[index], bindings, source, arguments)) is not None:
                return Mismatch(index, f"axis {index} is {shape[index]}, but {problem}")
    if stars and (axis := axes[stars[0]]).name:
        sizes = tuple(shape[stars[0] : stars[0] + spare + 1])
        if (problem := _match_variadic(axis, sizes, bindings, source)) is not None:
            return Mismatch(stars[0], f"*{axis.name} is {sizes}, but {problem}")
    return None


def _match_axis(axis: Axis, size: int, bindings: Bindings, source: str, arguments: Any) -> str | None:
    if axis.broadcasts and size == 1:
        return None
    if axis.name is not None:
        if axis.name not in bindings:
            bindings[axis.name] = (size, source)
        bound, by = bindings[axis.name]
        return None if size == bound else f"{axis.name} = {bound}, from {by}"
    if axis.expression is not None:
        expected = _evaluate(_compile(axis.expression), bindings, arguments or {})
        return None if size == expected else f"{axis.expression} = {expected}"
    return None if axis.size is None or size == axis.size else f"{axis.size} is expected"


def _match_variadic(axis: Axis, sizes: tuple, bindings: Bindings, source: str) -> str | None:
    key, loose_key = f"*{axis.name}", f"#*{axis.name}"
    if key not in bindings and loose_key not in bindings:
        bindings[loose_key if axis.broadcasts else key] = (sizes, source)
        return None
    was_loose = key not in bindings
    bound, by = bindings[loose_key if was_loose else key]
    pairs = list(zip_longest(reversed(bound), reversed(sizes), fillvalue=1))[::-1]
    joint = tuple([b if a == 1 else a for a, b in pairs])
    fits = all([a == b or a == 1 or b == 1 for a, b in pairs])
    if not (fits and (axis.broadcasts or joint == sizes) and (was_loose or joint == bound)):
        return f"*{axis.name} = {bound}, from {by}"
    if was_loose:
        bindings[loose_key if axis.broadcasts else key] = (joint, source)
    return None


_OPERATORS = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "FloorDiv": operator.floordiv,
    "Div": operator.truediv, "Mod": operator.mod, "Pow": lambda a, b: a ** min(b, 64), "USub": operator.neg,
    "min": min, "max": max, "abs": abs, "len": len, "int": int, "round": round, "Subscript": operator.getitem,
}  # fmt: skip
_compiled: dict[str, tuple] = {}


def _compile(expression: str) -> tuple:
    """An expression as nested tuples: unlike `eval`, a compiler can trace their evaluation."""
    return _compiled[expression] if expression in _compiled else prepare(expression)


@lru_cache(maxsize=1024)
def _parse_expression(expression: str) -> tuple:
    def convert(node: ast.AST, braced: bool) -> tuple:
        match node:
            case ast.Constant(value=int() | str() | float() as value):
                return ("constant", value)
            case ast.Name(id=name):
                return ("argument" if braced else "axis", name)
            case ast.Set(elts=[inner]):
                return convert(inner, True)
            case ast.Attribute(value=owner, attr=name) if braced:
                return ("attribute", name, convert(owner, braced))
            case ast.BinOp(left=a, op=op, right=b) if type(op).__name__ in _OPERATORS:
                return (type(op).__name__, convert(a, braced), convert(b, braced))
            case ast.UnaryOp(op=ast.USub(), operand=a):
                return ("USub", convert(a, braced))
            case ast.Subscript(value=a, slice=b):
                return ("Subscript", convert(a, braced), convert(b, braced))
            case ast.Call(func=ast.Name(id=name), args=operands) if name in _OPERATORS:
                return (name, *[convert(operand, braced) for operand in operands])
        raise SpecError(f"{expression!r} is not a size, a name or arithmetic on them")

    try:
        return convert(ast.parse(expression, mode="eval").body, False)
    except (SyntaxError, RecursionError, ValueError):
        raise SpecError(f"{expression!r} is not a size, a name or arithmetic on them") from None


def prepare(expression: str) -> tuple:
    """Parse an expression ahead of its use."""
    tree = _parse_expression(expression)
    if len(_compiled) < 1024:
        _compiled[expression] = tree
    return tree


def reads_arguments(axes: tuple[Axis, ...]) -> list[str]:
    """The `{...}` parts of some axes."""
    return [part for axis in axes for part in re.findall(r"\{(.*?)\}", axis.expression or "")]


def _evaluate(tree: tuple, bindings: Bindings, arguments: Mapping[str, Any]) -> Any:
    kind, name = tree[0], tree[1]
    if kind == "constant":
        return name
    if kind in ("axis", "argument"):
        if name not in (bindings if kind == "axis" else arguments):
            raise SpecError(f"the {kind} {name!r} is used in an expression before anything has given it a value")
        return bindings[name][0] if kind == "axis" else arguments[name]
    if kind == "attribute":
        return getattr(_evaluate(tree[2], bindings, arguments), tree[1])
    operands = [_evaluate(operand, bindings, arguments) for operand in tree[1:]]
    try:
        return _OPERATORS[kind](*operands)  # type: ignore[operator]
    except (ArithmeticError, TypeError, LookupError, ValueError) as error:
        raise SpecError(f"an axis's expression fails: {error}") from None
