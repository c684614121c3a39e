import math
from collections.abc import Iterator

from curry_core.finding import Finding
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.trace import origin


@rule("non-finite-inputs", explains=("initial-loss", "unscaled-inputs"))
def non_finite_inputs(facts: Facts) -> Iterator[Finding]:
    """A batch holds NaN or infinity.

    One such value turns every weight into NaN. Missing values and the standardising of a constant column
    are the usual sources. Missing targets that the loss masks out are correct.

    Bad: `(x - x.mean(0)) / x.std(0)`

    Good: `(x - x.mean(0)) / (x.std(0) + 1e-8)`, after filling in missing values
    """
    runs = require([run for run in facts.training() if run.rows], "the model's inputs could not be read")
    for run in runs:
        inputs = [value for _, value in run.entries]
        loss_is_finite = run.loss_value is None or math.isfinite(run.loss_value)
        for value in inputs if loss_is_finite else run.data_values():
            if value.sample and not value.sample.finite:
                made = origin(value).producer
                yield Finding(
                    f"the {'inputs' if value in inputs else 'targets'} of step {run.step + 1} hold NaN or infinity",
                    "fill in or drop missing values, and guard divisions and logarithms in the preprocessing",
                    made.at if made and made.name in ("div", "log", "sqrt") else run.at,
                )
                return
