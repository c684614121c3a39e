"""Questions that only the user's source text can answer: what a thing is called, and where it is defined."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from curry_core.source import Location, user_files


@cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@cache
def statements(file: str) -> tuple[ast.stmt, ...]:
    """Every statement of a file, outer before inner. A file that isn't plain Python has none."""
    return tuple(node for node in ast.walk(_tree(file)) if isinstance(node, ast.stmt))


class Scope(NamedTuple):
    """A function or a module, without the functions and classes defined in it."""

    file: str
    root: ast.FunctionDef | ast.Module
    nodes: list[Any]

    @property
    def name(self) -> str:
        return getattr(self.root, "name", "")

    @property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call)]

    def has_alternative(self, statement: ast.stmt) -> bool:
        """Whether a branch may replace a statement: the source alone can't tell which of them runs."""
        if not isinstance(statement, ast.Assign):
            return any(isinstance(n, ast.If) and n.orelse and statement in n.body + n.orelse for n in self.nodes)
        others = (n for n in self.nodes if isinstance(n, ast.Assign) and not isinstance(n.value, ast.Constant))
        return sum(ast.unparse(n.targets[0]) == ast.unparse(statement.targets[0]) for n in others) > 1


@cache
def _scopes_of(file: str) -> list[Scope]:
    def within(node: ast.AST) -> Iterator[ast.AST]:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.FunctionDef | ast.ClassDef):
                yield from (child, *within(child))

    functions = [node for node in statements(file) if isinstance(node, ast.FunctionDef)]
    roots: list[ast.FunctionDef | ast.Module] = [_tree(file), *functions]
    return [Scope(file, root, list(within(root))) for root in roots]


def scopes() -> list[Scope]:
    return [scope for file in list(user_files) for scope in _scopes_of(file)]


def scope_at(at: Location) -> Scope:
    around = enclosing(at)
    return next(scope for scope in reversed(_scopes_of(at.file)) if not scope.name or scope.root in around)


def callee(call: ast.Call) -> str:
    """The last name of what a call calls: `model` for `self.model(x)`."""
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def enclosing(at: Location) -> list[ast.stmt]:
    return [node for node in statements(at.file) if node.lineno <= at.line <= (node.end_lineno or 0)]


def statement_text(at: Location | None) -> str:
    """The whole simple statement at a line, without comments."""
    if at is None or not (nodes := enclosing(at)) or hasattr(nodes[-1], "body"):
        return at.text if at else ""
    return ast.unparse(nodes[-1])


def loop_around(at: Location) -> range | None:
    """The lines of the outermost loop around a line, within its function."""
    return next((range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops_around(at)), None)


def loops_around(at: Location) -> list[ast.stmt]:
    nodes = enclosing(at)
    starts = [i for i, node in enumerate(nodes) if isinstance(node, ast.FunctionDef)]
    return [node for node in nodes[max(starts, default=0) :] if isinstance(node, ast.For | ast.While)]


def words(places: Iterable[Location]) -> set[str]:
    """The lower-case words in the names that some statements use."""
    return words_in(" ".join(map(statement_text, places)))


def words_in(text: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1_\2", text).lower()))


def methods_called(at: Location, lines: range) -> dict[str, Location]:
    """The methods that some lines call, themselves or through the user's functions, each with a line that calls it."""
    functions = {
        node.name: (file, node)
        for file in list(user_files)
        for node in statements(file)
        if isinstance(node, ast.FunctionDef)
    }
    pending: list[tuple[str, ast.AST]] = [(at.file, node) for node in statements(at.file) if node.lineno == lines.start]
    found: dict[str, Location] = {}
    while pending:
        file, body = pending.pop()
        for call in (node for node in ast.walk(body) if isinstance(node, ast.Call)):
            name = callee(call)
            if isinstance(call.func, ast.Attribute):
                found.setdefault(name, Location(file, call.lineno))
            pending += [functions.pop(name)] if name in functions else []
    return found


def has_axis_annotation(code: CodeType) -> bool:
    """Whether a function's signature has annotations that could be jaxtyping's, or aliases of them."""
    for node in statements(code.co_filename):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            notes = [node.returns, *(arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg))]
            if start == code.co_firstlineno:
                return any(note and ast.unparse(note) not in ("int", "float", "str", "bool", "None") for note in notes)
    return False


def search(pattern: str) -> Iterator[Location]:
    compiled = re.compile(pattern)
    for file in list(user_files):
        for number, text in enumerate(linecache.getlines(file), 1):
            if compiled.search(text.partition("#")[0]):
                yield Location(file, number)


def definition_of(path: str) -> Location | None:
    """The line that defines a layer or parameter such as `encoder.fc1`, where exactly one line fits."""
    for part in reversed(path.split(".")):
        name = re.escape(part)
        found = list(search(rf"""self\.{name}\s*=[^=]|["']{name}["']\s*:|name=["']{name}["']"""))
        if found:
            return found[0] if len(found) == 1 else None
    return None
