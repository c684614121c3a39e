"""What a backend implements. Only `Arrays` is required; checks that need another part are skipped without it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np

    from curry_core.handoff.crash import Crash
    from curry_core.handoff.triple import Triple
    from curry_core.health.run import Run
    from curry_core.preflight.facts import Facts
    from curry_core.preflight.setup import Setup
    from curry_core.script.observation import Observation
    from curry_core.trace import Op


class Arrays(Protocol):
    name: str

    def owns_array(self, value: Any) -> bool: ...

    def to_numpy(self, array: Any) -> np.ndarray: ...


@runtime_checkable
class Prober(Protocol):
    """Runs a model for `run_preflight`, leaving no trace."""

    def owns_model(self, model: Any) -> bool: ...

    def probe(self, setup: Setup, facts: Facts) -> None: ...

    def overfit(self, setup: Setup, steps: int) -> list[float]:
        """The losses of a copy trained on the one batch. It may stop once the loss is down to a tenth."""


@runtime_checkable
class DataReader(Protocol):
    """Reads the framework's own loaders without disturbing them."""

    def read_pipeline(self, pipeline: Any) -> Iterator[Any] | None:
        """Single samples, or None where the pipeline isn't this framework's."""

    def keep_random_state(self) -> AbstractContextManager[Any]: ...


@runtime_checkable
class ScriptObserver(Protocol):
    def observe(self, observation: Observation) -> None:
        """Hook into the framework for `curry check`, and fill in `observation.facts` as the script runs."""


class Surveyed(Protocol):
    def ops(self) -> list[Op]: ...

    def crashes(self, error: BaseException | None) -> list[Crash]: ...


@runtime_checkable
class Surveyor(Protocol):
    """Traces tensor operations, so that a crash can be followed upstream."""

    def survey(self) -> AbstractContextManager[Surveyed]: ...

    def without_weights(self, build: Callable[[], Any]) -> None:
        """Call `build` with this framework's allocation switched off."""

    def trace_shapes(self, build_model: Callable[[], Any], cases: list[dict[Any, Triple]]) -> list[Any]:
        """For each case, by position or keyword: the outputs' triples; or a `Crash`, an error or a `Skip`."""


@runtime_checkable
class Recorder(Protocol):
    def record(self, run: Run, model: Any, optimizer: Any) -> AbstractContextManager[Any]:
        """Feed health samples to `run` while the context is open. Without a model, find it by watching."""
