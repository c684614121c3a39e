"""What the source says of a model's mode, in code that the check didn't reach."""

import ast

from curry_core.preflight.passes import SCORING_WORDS, Pass
from curry_core.source import Location
from curry_core.syntax import Scope, callee, enclosing, scope_at, scopes, words, words_in

ON_PURPOSE = frozenset({"mc", "monte", "uncertainty"})
_UNTRACKED = ("no_grad", "inference_mode")


def scored_without_switch(training: Pass) -> Location | None:
    """A line that scores the trained model, with no switch to evaluation mode on any way there."""
    if not (training.stack and training.in_users_loop):
        return None
    trained_at = training.stack[0]
    home = scope_at(trained_at)
    makers = {callee(call) for call in home.calls if call.lineno == trained_at.line}
    names = {name for name in makers if words_in(name) & {"model", "net", "network", "classifier", "cnn", "mlp"}}
    for scope in scopes():
        for call in scope.calls:
            at = Location(scope.file, call.lineno)
            if callee(call) in names and at != trained_at and _scores(at, scope) and not _switches(scope, at.line, ()):
                return at
    return None


def _scores(at: Location, scope: Scope) -> bool:
    blocks = [node for node in enclosing(at) if isinstance(node, ast.With | ast.For | ast.If)]
    headers = [ast.unparse(node).partition("\n")[0] for node in blocks]
    decorators = list(map(ast.unparse, getattr(scope.root, "decorator_list", ())))
    untracked = any(name in text for text in headers + decorators for name in _UNTRACKED)
    said = words([at]) | words_in(" ".join([scope.name, *headers]))
    return untracked and bool(said & SCORING_WORDS) and not said & ON_PURPOSE


def _switches(scope: Scope, line: int, seen: tuple[Scope, ...]) -> bool:
    """Whether a scope may have switched the mode by a line. One that nothing visibly calls gets the benefit."""
    helpers = {other.name for other in scopes() if other.name and any(map(_is_switch, other.calls))}
    if any(call.lineno <= line and (_is_switch(call) or callee(call) in helpers) for call in scope.calls):
        return True
    if not scope.name or scope in seen:
        return False
    callers = [(other, call.lineno) for other in scopes() for call in other.calls if callee(call) == scope.name]
    return not callers or any(_switches(other, at, (*seen, scope)) for other, at in callers)


def _is_switch(call: ast.Call) -> bool:
    given = [ast.unparse(argument) for argument in (*call.args, *(keyword.value for keyword in call.keywords))]
    sets_mode = isinstance(call.func, ast.Attribute) and callee(call) == "train" and len(given) == 1
    return ("eval" in words_in(callee(call)) and len(given) < 2) or (sets_mode and given != ["True"])
