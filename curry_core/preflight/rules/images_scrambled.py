from collections.abc import Iterator

import numpy as np

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts, require
from curry_core.preflight.rule import rule
from curry_core.syntax import search

SMOOTHER = 0.6
_THREE_AXES = r"\b(reshape|view)\(.*,.*,"


@rule("images-scrambled", Severity.WARNING, explains=("reshape-swaps-axes",))
def images_scrambled(facts: Facts) -> Iterator[Finding]:
    """The input images were reshaped between channels-first and channels-last, rather than transposed.

    Neighbouring pixels are then no longer neighbours. It shows as images that are far smoother when their bytes
    are read in the other layout.

    Bad: `image.reshape(3, height, width)`

    Good: `image.transpose(2, 0, 1)`
    """
    runs = [run for run in facts.distinct_training() if run.images is not None]
    for run in require(runs, "the inputs are not colour images"):
        count, *shape = run.images.shape
        if shape[0] <= 4:
            given, other = run.images, np.moveaxis(run.images.reshape(count, *shape[1:], shape[0]), 3, 1)
        else:
            given, other = np.moveaxis(run.images, 3, 1), run.images.reshape(count, shape[2], *shape[:2])
        if _roughness(other) < SMOOTHER * _roughness(given) and (reshapes := list(search(_THREE_AXES))):
            of_images = [at for at in reshapes if "im" in at.text or "3," in at.text or "3)" in at.text]
            yield Finding(
                "the images' pixels are scrambled, as by a reshape between channels-first and channels-last",
                f"move the channel axis with {facts.words['transpose']}",
                (of_images or reshapes)[0],
                evidence=(f"read in the other layout, they are {_roughness(given) / _roughness(other):.1f}x smoother",),
            )


def _roughness(images: np.ndarray) -> float:
    return float(sum(np.abs(np.diff(images, axis=axis)).mean() for axis in (2, 3))) + 1e-12
