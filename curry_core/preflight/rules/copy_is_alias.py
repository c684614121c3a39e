import ast
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule
from curry_core.source import Location
from curry_core.syntax import Scope, callee, loops_around, names_in, scopes, words_in

_LAGGING = {"target", "tgt", "ema", "teacher"}
_NETWORKS = {"net", "network", "model", "critic", "actor", "policy", "q", "qf", "encoder"}


@rule("copy-is-alias", Severity.WARNING, scope="loop")
def copy_is_alias(facts: Facts) -> Iterator[Finding]:
    """A target network or the best weights so far are another name for the live model, not a copy.

    They then change with every step. This is read from the source, where weights are updated in place.

    Bad: `target_net = net`; `best = model.state_dict()`

    Good: `copy.deepcopy` of either
    """
    facts.loop()
    for scope in scopes():
        for node in scope.nodes:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name | ast.Attribute):
                name, at = ast.unparse(node.targets[0]), Location(scope.file, node.lineno)
                aliases = _aliases_a_network(name, node, scope) or _keeps_live_weights(name, node, at, scope)
                if aliases and not scope.has_alternative(node):
                    message = f"`{name}` shares its weights with the model that is trained"
                    yield Finding(message, f"use copy.deepcopy({ast.unparse(node.value)})", at)


def _aliases_a_network(name: str, node: ast.Assign, scope: Scope) -> bool:
    source, said = ast.unparse(node.value), words_in(name.rpartition(".")[2])
    if not (said & _LAGGING and words_in(source) & _NETWORKS) or words_in(source) & _LAGGING:
        return False
    assignments = [(ast.unparse(n.targets[0]), n.value) for n in scope.nodes if isinstance(n, ast.Assign)]
    built = any(own == source and isinstance(value, ast.Call) for own, value in assignments)
    # It is kept up to date by hand, which would be pointless for an alias.
    updated = any(
        callee(call) in ("load_state_dict", "parameters") and ast.unparse(call.func).startswith(name + ".")
        for other in scopes()
        for call in other.calls
    )
    return built and updated


def _keeps_live_weights(name: str, node: ast.Assign, at: Location, scope: Scope) -> bool:
    loops = loops_around(at)
    if not (loops and "best" in words_in(name) and isinstance(node.value, ast.Call)):
        return False
    later = (call for call in scope.calls if call.lineno > (loops[-1].end_lineno or 0) and name in names_in(call))
    return callee(node.value) == "state_dict" and any(callee(call) in ("load_state_dict", "save") for call in later)
