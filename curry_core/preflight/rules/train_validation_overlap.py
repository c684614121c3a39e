import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from curry_core.finding import Finding, Severity, Skip
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.passes import HELD_OUT_WORDS, TRAINING_WORDS
from curry_core.preflight.pipelines import Split
from curry_core.preflight.rule import grouped, rule
from curry_core.preflight.samples import row_digests
from curry_core.preflight.split_names import scores_training_data
from curry_core.source import Location
from curry_core.syntax import loops_around, search, statement_text, words, words_in

TOLERATED = 0.02


@rule("train-validation-overlap", under="assert_no_leak_in_data_pipeline", explains=("fitted-before-split",))
def train_validation_overlap(facts: Facts) -> Iterator[Finding]:
    """Validation samples are also training samples.

    The validation score then measures memory. Small discrete samples repeat by chance, so the overlap is held
    against how often the training data repeats itself. Under `curry check`, under 2% is a note, and scoring the
    training set beside a clean validation set is correct.

    Bad: `train, val = data[:-100], data[100:]`

    Good: `train, val = data[:-100], data[-100:]`
    """
    facts.need("data")
    feeding = {run.input.loader: run for run in facts.passes if run.loss and run.input}
    named_for_training = [loader for loader in facts.loaders if _is_named_training(loader.at)]
    for loader, run in feeding.items() if len(feeding) == 1 and named_for_training else ():
        if loader and loader.held_out and not any(other.epochs for other in named_for_training):
            loops = [Location(at.file, loop.lineno) for at in run.stack for loop in loops_around(at)[::-1]]
            message, fix = "the model trains on the held-out data", "train on the training loader"
            yield Finding(message, fix, next(iter(loops), loader.at), severity=Severity.WARNING)
            return
    for at, given, meant in islice(scores_training_data(), facts.observed):
        message = f"this scores `{given}`, where the held-out data seems to be meant"
        yield Finding(message, f"pass `{meant}`", at, severity=Severity.WARNING)
        return
    pairs = facts.splits or _from_variables(facts) or _from_masks(facts) or _from_passes(facts)
    verdicts = [(train, held, *_overlap(train, held)) for train, held in pairs]
    some_clean = any(shared <= chance for *_, shared, chance in verdicts)
    for train, held, shared, chance in verdicts:
        share = shared / len(held.digests)
        looked = f"looked at {_amount(train)} training and {_amount(held)} validation samples"
        if shared > chance and (held.is_held_out or (share < 0.98 and not some_clean and train.complete)):
            yield Finding(
                f"{shared} of {len(held.digests)} validation samples are also training samples",
                "split the data once, into parts that share no sample",
                held.at,
                evidence=(looked,),
                severity=Severity.NOTE if facts.observed and share < TOLERATED else None,
            )
        elif not facts.observed:
            yield Finding(f"no leaked sample found; {looked}", "nothing", severity=Severity.NOTE)


def _is_named_training(at: Location | None) -> bool:
    return bool(words_in(statement_text(at).partition("=")[0]) & {*TRAINING_WORDS, "trainloader"})


def _amount(split: Split) -> str:
    return f"{'all ' if split.complete else ''}{len(split.digests):,}"


def _overlap(train: Split, held: Split) -> tuple[int, float]:
    """How many held-out samples are in the training data, and how many chance could explain."""
    counts = Counter(train.digests)
    repeated = sum(n for n in counts.values() if n > 1) / len(train.digests)
    expected = repeated * len(held.digests)
    return sum(sample in counts for sample in held.digests), 1.25 * expected + 4 * math.sqrt(expected)


def _from_variables(facts: Facts) -> list[tuple[Split, Split]]:
    """Tables of real numbers with names like `x_train` and `x_val`, the first of which the model trains on."""
    seen = {row for run in facts.passes if run.loss for row in run.rows}
    tables = {name: t for name, t in facts.tables.items() if t.dtype.kind == "f" and t[0].size > 3}
    for name, table in tables.items():
        if (
            words_in(name) & TRAINING_WORDS
            and not words_in(name) & HELD_OUT_WORDS
            and seen
            and seen <= set(rows := row_digests(table))
        ):
            train = Split(list(rows), complete=True)
            return [
                (
                    train,
                    Split(list(row_digests(held)), complete=True, at=next(search(rf"\b{other}\b[\w, ]*=[^=]"), None)),
                )
                for other, held in tables.items()
                if words_in(other) & HELD_OUT_WORDS and held.shape[1:] == table.shape[1:]
            ]
    return []


def _from_masks(facts: Facts) -> list[tuple[Split, Split]]:
    """Where one input is split by indices or masks, as a graph's nodes are: `idx_train` and `idx_val`, say."""
    if len({run.rows for run in facts.passes if run.loss}) != 1:
        return []
    picks = {
        name: [str(i).encode() for i in (np.flatnonzero(table) if table.dtype == bool else table)]
        for name, table in facts.tables.items()
        if table.ndim == 1 and table.dtype.kind in "ib"
    }
    training = [name for name in picks if words_in(name) & TRAINING_WORDS and not words_in(name) & HELD_OUT_WORDS]
    return [
        (Split(picks[training[0]], True), Split(rows, True, at=next(search(rf"\b{name}\b[\w, ]*=[^=]"), None)))
        for name, rows in picks.items()
        if len(training) == 1 and words_in(name) & HELD_OUT_WORDS and not words_in(name) & TRAINING_WORDS
        if rows and picks[training[0]]
    ]


def _from_passes(facts: Facts) -> list[tuple[Split, Split]]:
    if not facts.observed:
        raise Skip("there is no data to compare; pass train_pipeline= and val_pipeline=")
    trained = require([run for run in facts.training() if run.rows], "the training inputs could not be read")
    scored = require([run for run in facts.evaluations() if run.rows], "the validation inputs could not be read")
    if any(len(set(run.rows)) < 0.99 * len(run.rows) for run in trained + scored):
        raise Skip("the samples are small and discrete, so they repeat by chance")
    train = Split(list({row for run in trained for row in run.rows}))
    batches = {run.rows for run in trained}
    pairs = []
    for stack, runs in grouped(scored, lambda run: run.stack).items():
        # The training input itself is scored where masks make the split, as on a graph.
        fresh = [run for run in runs if run.rows not in batches]
        names = words(stack)
        seen = [bool(set(run.rows).intersection(train.digests)) for run in fresh]
        held_out = (
            bool(names & HELD_OUT_WORDS)
            and "train" not in words(stack[-1:]) - words(trained[0].stack[-1:])
            and sum(seen) > 0.6 * len(seen)
        )
        if fresh and train.digests:
            pairs.append(
                (train, Split([row for run in fresh for row in run.rows], at=fresh[0].at, is_held_out=held_out))
            )
    return require(pairs, "only the training batches were scored")
