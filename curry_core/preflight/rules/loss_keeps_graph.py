import itertools
import re
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import grouped, rule
from curry_core.syntax import search, statement_text
from curry_core.trace import upstream


@rule("loss-keeps-graph", Severity.WARNING, scope="loop")
def loss_keeps_graph(facts: Facts) -> Iterator[Finding]:
    """A running total or a list holds tensors that are still attached to their graphs.

    Every past step's graph stays alive, so memory grows until the total is reset.

    Bad: `total += loss`

    Good: `total += loss.item()`
    """
    facts.loop(steps=3)
    runs = facts.training()
    step_of = {op: run.step for run in runs for op in run.ops}
    needed = {op for run in runs for op in run.needed}
    totals = [op for op in step_of if op.name == "add" and op not in needed and any(v.learns for v in op.outputs)]
    for at, ops in grouped(totals, lambda op: op.at).items():
        own = set(ops)
        # A moving average scales the total before it adds to it.
        earlier = {op: upstream(op.inputs, lambda made: made.name in ("mul", "div"), lambda v: v.learns) for op in ops}
        carried = [op for op in ops if any(made in own and step_of[made] < step_of[op] for made in earlier[op])]
        if len(carried) >= 2:
            yield Finding(
                "this total keeps the graph of every past step alive",
                "add a plain number: .item(), or .detach() to avoid a device sync",
                at,
            )
    if facts.kept_losses >= 5:
        for name in {m[1] for run in runs if (m := re.search(r"(\w+)\)?\.backward", statement_text(run.loss_at)))}:
            for at in itertools.islice(search(rf"\.append\(\s*{name}\s*\)"), 1):
                yield Finding(
                    "this list keeps the graph of every past step alive",
                    f"append {name}.item(), or {name}.detach() to avoid a device sync",
                    at,
                    evidence=(f"{facts.kept_losses} earlier losses are still attached to their graphs",),
                )
