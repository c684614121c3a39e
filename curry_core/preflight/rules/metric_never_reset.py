import ast
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.passes import SCORING_WORDS
from curry_core.preflight.rule import rule
from curry_core.source import Location
from curry_core.syntax import Scope, callee, loop_around, names_in, scopes, words_in


@rule("metric-never-reset", Severity.WARNING, scope="loop")
def metric_never_reset(facts: Facts) -> Iterator[Finding]:
    """A validation metric is made once and read in every epoch, and nothing resets it.

    Each score is then an average over all epochs so far. This is read from the source.

    Bad: `print(val_accuracy.compute())` in the loop

    Good: the same, followed by `val_accuracy.reset()`
    """
    reads = [(scope, call, name) for scope, call, name in _calls_of("compute") if words_in(name) & SCORING_WORDS]
    # A metric that is passed to a function may be reset under another name.
    resets = {None if name in _parameters(scope) else name for scope, _, name in _calls_of("reset")}
    for scope, call, name in require(reads, "the script reads no validation metric object"):
        made = [
            (other, Location(other.file, node.lineno))
            for other in scopes()
            for node in other.nodes
            if isinstance(node, ast.Assign) and name in names_in(node.targets[0])
        ]
        if resets & {name, None} or len(made) != 1 or loop_around(made[0][1]) or _is_handed_on(name):
            continue
        at = Location(scope.file, call.lineno)
        called_from = [Location(s.file, c.lineno) for s in scopes() for c in s.calls if callee(c) == scope.name]
        if any(map(loop_around, called_from)) if made[0][0] is not scope else _in_the_training_loop(at, facts):
            yield Finding(f"`{name}` is never reset, so it mixes all epochs so far", f"call {name}.reset()", at)


def _calls_of(method: str) -> Iterator[tuple[Scope, ast.Call, str]]:
    for scope in scopes():
        for call in scope.calls:
            if callee(call) == method and not call.args and isinstance(getattr(call.func, "value", None), ast.Name):
                yield scope, call, call.func.value.id  # type: ignore[attr-defined]


def _parameters(scope: Scope) -> set[str]:
    return {node.arg for node in scope.nodes if isinstance(node, ast.arg)}


def _is_handed_on(name: str) -> bool:
    """Whether it is in a list or tuple, as when a loop resets several metrics."""
    groups = (node for scope in scopes() for node in scope.nodes if isinstance(node, ast.List | ast.Tuple))
    items = (item for group in groups if isinstance(group.ctx, ast.Load) for item in group.elts)
    return any(getattr(item, "id", None) == name for item in items)


def _in_the_training_loop(at: Location, facts: Facts) -> bool:
    lines = loop_around(at) or range(0)
    return any(own.file == at.file and own.line in lines for own in facts.training()[0].stack)
