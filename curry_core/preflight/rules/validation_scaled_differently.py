import re
from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.passes import HELD_OUT_WORDS, Pass
from curry_core.preflight.rule import grouped, rule
from curry_core.preflight.samples import Sample, summarise
from curry_core.source import Location
from curry_core.syntax import search, words

FAR_APART = 15
_ON_PURPOSE = {"ood", "noise", "noisy", "shift", "shifted", "extrapolation", "corrupted", "adv", "attack"}


@rule("validation-scaled-differently", Severity.WARNING, scope="loop")
def validation_scaled_differently(facts: Facts) -> Iterator[Finding]:
    """The validation inputs were not scaled as the training inputs were.

    One kind is 15 times the size of the other, or images run from 0 to 1 on one side and are centred on the other.

    Bad: `Normalize(...)` in the training transform alone

    Good: the same normalisation in both
    """
    facts.need("data")
    for trained, scored, is_image, at in require(list(_pairs(facts)), "no validation inputs could be read"):
        sizes = [np.median([sample.rms for sample in side]) + 1e-9 for side in (trained, scored)]
        ranges = [(min(s.low for s in side), max(s.high for s in side)) for side in (trained, scored)]
        unit, centred = (
            any(low >= 0 and 0.5 < high <= 1 for low, high in ranges),
            any(low < -0.3 and (high > 1.9 or -low > 0.85 * high) for low, high in ranges),
        )
        noised = next(search(r"(?i)nois|randn_like"), None) if unit and centred else None
        if max(sizes) > FAR_APART * min(sizes) > 1e-6 or (is_image and unit and centred and not noised):
            yield Finding(
                "the validation inputs are not scaled as the training inputs are",
                "put both through the same scaling, with the training data's statistics",
                at,
                evidence=tuple(
                    f"{name} inputs run from {low:.3g} to {high:.3g}"
                    for name, (low, high) in zip(("training", "validation"), ranges)
                ),
            )
            return


def _pairs(facts: Facts) -> Iterator[tuple[list[Sample], list[Sample], bool, Location | None]]:
    def form(run: Pass) -> tuple | None:
        readable = run.input and run.input.is_float and run.input.sample
        return (run.entries[0][0].at, run.input.shape[1:]) if run.input and readable else None

    trained = grouped([run for run in facts.training() if form(run)], form)
    scored = [run for run in facts.passes if not run.loss and run.is_validation and form(run) in trained]
    for stack, runs in grouped(scored, lambda run: run.stack).items():
        if words(stack) & HELD_OUT_WORDS and not words(stack) & _ON_PURPOSE:
            ours, theirs = ([run.input.sample for run in side] for side in (trained[form(runs[0])], runs))
            loader = runs[0].input.loader
            yield ours, theirs, len(runs[0].input.shape) == 4, loader.at if loader else runs[0].at
    if scored:
        return  # what the model was given counts: a script may scale each batch
    # Unless the model gets its training samples as they are, the script may yet scale the other too.
    for train, held in facts.splits:
        if train.head is not None and held.head is not None and held.is_held_out and train.head.dtype.kind == "f":
            first = summarise(train.head, whole=False)
            if train.head.shape[1:] == held.head.shape[1:] and _as_given(first, trained):
                yield [first], [summarise(held.head, whole=False)], train.head.ndim == 4, held.at
    for name, table in facts.tables.items():
        others = (re.sub("train(ing)?", word, name) for word in sorted(HELD_OUT_WORDS))
        for other in (other for other in others if other != name and other in facts.tables and table.dtype.kind == "f"):
            own, held_out = (summarise(facts.tables[key][:256], whole=False) for key in (name, other))
            if table.shape[1:] == facts.tables[other].shape[1:] and _as_given(own, trained):
                made = list(search(rf"^\s*{other}\s*=[^=]")) or list(search(rf"\b{other}\b[\w, ]*=[^=]"))
                if not any(search(rf"\b{other}\b(\[.*\])?\s*[-/]")):
                    yield [own], [held_out], table.ndim == 4, made[-1] if made else None


def _as_given(sample: Sample, trained: dict) -> bool:
    return any(0.8 < runs[0].input.sample.rms / (sample.rms + 1e-9) < 1.25 for runs in trained.values())
