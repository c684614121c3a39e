import ast
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.source import Location
from curry_core.syntax import Scope, callee, scopes, words_in

RISING = frozenset({"acc", "accuracy", "dice", "iou", "miou", "auc", "auroc", "bleu", "psnr", "recall", "precision"})
FALLING = frozenset({"loss", "error", "err", "mse", "mae", "rmse", "perplexity", "ppl", "wer", "cer", "nll"})


@rule("plateau-wrong-way", Severity.WARNING, scope="loop")
def plateau_wrong_way(facts: Facts) -> Iterator[Finding]:
    """A plateau scheduler waits for a score to fall, or for a loss to rise.

    It then cuts the learning rate while the model improves. What it is given is read from the names in the source.

    Bad: `ReduceLROnPlateau(optimizer)`, stepped with an accuracy

    Good: `ReduceLROnPlateau(optimizer, mode="max")`
    """
    schedule, *_ = require([s for s in facts.schedules if s.wants_rise is not None], "there is no plateau scheduler")
    metrics = require(list(_metrics()), "the name of the scheduler's metric doesn't say what it is")
    for at, text, rises in metrics[:1]:
        if all(other != schedule.wants_rise for *_, other in metrics):
            yield Finding(
                f"the scheduler waits for `{text}` to {'fall' if rises else 'rise'}",
                f"pass mode={'max' if rises else 'min'!r}",
                schedule.made_at,
                evidence=(f"it is given `{text}` at {at}",),
            )


def _metrics() -> Iterator[tuple[Location, str, bool]]:
    for scope in scopes():
        for call in scope.calls:
            steps_a_scheduler = callee(call) == "step" and "sched" in ast.unparse(call.func).lower()
            if steps_a_scheduler and call.args and isinstance(call.args[0], ast.Name | ast.Attribute | ast.Subscript):
                text = ast.unparse(call.args[0])
                said = words_in(text) & (RISING | FALLING) or _returned_as(text, scope)
                if bool(said & RISING) != bool(said & FALLING):
                    yield Location(scope.file, call.lineno), text, bool(said & RISING)


def _returned_as(name: str, scope: Scope) -> set[str]:
    """The words in what is returned by the function that a variable comes from."""
    values = [n.value for n in scope.nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == name]
    functions = [other for other in scopes() for v in values if isinstance(v, ast.Call) and other.name == callee(v)]
    returned = " ".join(ast.unparse(n) for other in functions for n in other.nodes if isinstance(n, ast.Return))
    return set() if "-" in returned else words_in(returned)
