from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.fitting import normalised_exactly
from curry_core.preflight.passes import HELD_OUT_WORDS
from curry_core.preflight.rule import rule
from curry_core.preflight.samples import row_digests
from curry_core.syntax import search, words, words_in


@rule("fitted-before-split", under="assert_no_leak_in_data_pipeline")
def fitted_before_split(facts: Facts) -> Iterator[Finding]:
    """A scaler, vocabulary or feature selector was fitted on the validation data too.

    The validation score is then optimistic. The evidence is the fit itself, a refitted copy, or training and
    validation data that together are normalised exactly.

    Bad: `train, val = split(scaler.fit_transform(data))`

    Good: `train, val = split(data); scaler.fit(train)`
    """
    facts.need("data")
    fix = "split first, fit on the training part alone, then transform both parts"
    trained = {row for run in facts.passes if run.loss for row in run.rows}
    scored = {row for run in facts.passes if not run.loss and run.is_validation for row in run.rows} - trained
    for train, held in facts.splits:
        trained |= set(train.digests)
        scored |= set(held.digests) - set(train.digests) if held.is_held_out else set()
    held_out = [
        table for name, table in facts.tables.items() if words_in(name) & HELD_OUT_WORDS and table.dtype.kind == "f"
    ]
    if facts.fits and not scored:
        scored = set(row_digests(max(held_out, key=np.size))) - trained if held_out else set()
    named = bool(held_out) or any(not run.loss and words(run.stack) & HELD_OUT_WORDS for run in facts.passes)
    if any(len(fit.digests) > fit.rows / 2 for fit in facts.fits if fit.rows):  # few rows are equal by chance
        trained, scored = trained | _last_steps(facts, False), _last_steps(facts, True) or scored
    for fit in facts.fits:
        shared = len(scored & fit.digests)
        also_others = scored - fit.digests  # rows that the fit never saw: then the rest were training rows
        if fit.split_later or (
            shared >= 4 and len(also_others) < 0.05 * shared and trained & fit.digests and (named or facts.splits)
        ):
            evidence = (
                (f"{shared} validation samples are among the {len(fit.digests)} that it was fitted on",)
                if shared
                else ()
            )
            yield Finding(f"{fit.name} is fitted on the validation data too", fix, fit.at, evidence=evidence)
            return
    for train, held in facts.splits:
        a, b = train.features, held.features
        if a is not None and b is not None and a.shape[1:] == b.shape[1:] and not normalised_exactly(a):
            how = normalised_exactly(np.concatenate([a, b]))
            if how and not set(held.digests) & set(train.digests):
                yield Finding(
                    "the data was normalised before it was split",
                    fix,
                    next(search(r"\.(mean|std|min|max)\(.*(0|axis|dim)"), held.at),
                    evidence=(f"training and validation data together have exactly {how}",),
                )
                return
    if not (facts.splits or scored):
        raise Skip(
            "there is no validation data to compare; pass val_pipeline=, or raise --steps until the script validates"
        )


def _last_steps(facts: Facts, held_out: bool) -> set[bytes]:
    """Where the samples are windows over a table, the row at which each ends."""
    runs = [run for run in facts.passes if (not run.loss and run.is_validation) == held_out]
    runs = [run for run in runs if run.loss or words(run.stack) & HELD_OUT_WORDS]
    windows = [run.input.sample.values for run in runs if run.input and run.input.sample]
    for train, held in facts.splits:
        windows += [held.head if held.is_held_out else None] if held_out else [train.head]
    return {row for batch in windows if batch is not None and batch.ndim == 3 for row in row_digests(batch[:, -1])}
