"""Which keys each random draw gets."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from curry_core.patching import Patches
from curry_core.preflight.facts import Draw, Facts
from curry_core.source import user_stack
from curry_jax import private
from curry_jax.arrays import plain

SAMPLERS = (
    "bernoulli",
    "normal",
    "uniform",
    "truncated_normal",
    "randint",
    "choice",
    "permutation",
    "categorical",
    "gumbel",
)
MAX_DRAWS = 2000
MAX_KEYS = 400


class DrawWatch:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.loss = 0  # which loss is being traced
        self.paused = False
        self._draws: dict[tuple, Draw] = {}
        self._occurrences: Counter = Counter()

    def install(self, patches: Patches) -> None:
        for name in SAMPLERS:
            patches.around(jax.random, name, partial(self._draw, name))

    def next_round(self) -> None:
        self._occurrences.clear()

    def _draw(self, name: str, original: Callable, /, key: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(key, *args, **kwargs)
        if not self.paused and len(self._draws) < MAX_DRAWS:
            with self.facts.measuring("state"):
                place = user_stack(), name, self.loss
                self._occurrences[place] += 1
                if (identity := (*place, self._occurrences[place])) not in self._draws:
                    self._draws[identity] = Draw(place[0], name, self.loss, result.shape)
                    self.facts.draws.append(self._draws[identity])
                private.emit(partial(self._receive, self._draws[identity]), [plain(key)])
        return result

    def _receive(self, draw: Draw, key: Any) -> None:
        if len(draw.keys) < MAX_KEYS:
            draw.keys.append((self.facts.steps, np.asarray(key).tobytes()))
