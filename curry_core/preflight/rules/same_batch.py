import ast
import re
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.passes import TRAINING_WORDS, Pass
from curry_core.preflight.rule import grouped, rule
from curry_core.preflight.samples import row_digests
from curry_core.source import Location
from curry_core.syntax import callee, loop_around, names_in, scope_at, statement_text, words_in
from curry_core.trace import Kind, lineage

_FETCHES = re.compile(r"next|(get|next|sample|random)_\w*batch")


@rule("same-batch", Severity.WARNING, scope="loop", explains=("single-class-batches",))
def same_batch(facts: Facts) -> Iterator[Finding]:
    """Every step fetches the same batch, although there is more data.

    The model memorises it. Full-batch training is correct.

    Bad: `x, y = next(iter(loader))` inside the loop

    Good: `for x, y in loader:`
    """
    facts.need_steps(5)
    runs = require([run for run in facts.training() if run.rows], "the model's inputs could not be read")
    for same in grouped(runs, lambda run: run.loss_at).values():
        run, rows = same[-1], set(same[-1].rows)
        if len(same) < 5 or len({other.rows for other in same}) > 1 or not run.input or len(rows) < 2:
            continue
        loader = run.input.loader
        # An input that is cut out once may be the whole training set, unless its source is named as that.
        fetched = all(other.fresh_input for other in same[1:])
        pools = [
            len(table)
            for name, table in facts.tables.items()
            if (fetched or words_in(name) & TRAINING_WORDS) and len(table) >= 3 * len(run.rows)
            if table[0].size * len(run.rows) == run.input.size and rows <= set(row_digests(table[:50_000]))
        ]
        if pools or (loader and (loader.batches or 0) > 1):
            sliced = [v.producer for v in lineage(run.input) if v.producer and v.producer.kind is Kind.INDEX]
            if sliced and re.search(r"\[[^\]]*(train|mask|label)", statement_text(sliced[0].at)):
                continue  # the training rows, picked out of the whole table
            yield Finding(
                f"all {len(same)} steps train on the same {len(run.rows)} samples",
                "advance through the data: make the iterator, the seed or the offset outside the loop",
                loader.fetched_at if loader else sliced[0].at if sliced else run.at,
                evidence=(f"there are {max(pools)} samples" if pools else "the loader has more batches",),
            )
        elif at := _fetched_before_the_loop(run):
            yield Finding(
                f"all {len(same)} steps train on the same {len(run.rows)} samples",
                "fetch a new batch inside the loop",
                at,
                evidence=("this batch is fetched once, before the loop",),
            )


def _fetched_before_the_loop(run: Pass) -> Location | None:
    for at in run.stack:
        lines, used = loop_around(at), set(re.findall(r"\w+", statement_text(at)))
        assignments = [n for n in scope_at(at).nodes if isinstance(n, ast.Assign) and used & names_in(n.targets[0])]
        fetches = [n for n in assignments if isinstance(n.value, ast.Call) and _FETCHES.fullmatch(callee(n.value))]
        if lines and fetches and all(node.lineno < lines.start for node in fetches):
            on_purpose = words_in(scope_at(at).name) & {"overfit", "sanity", "debug", "benchmark"}
            return None if on_purpose else Location(at.file, max(node.lineno for node in fetches))
    return None
