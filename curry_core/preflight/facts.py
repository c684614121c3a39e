"""What backends measure and rules read."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from curry_core.finding import Skip
from curry_core.source import Location
from curry_core.syntax import definition_of

if TYPE_CHECKING:
    from curry_core.handoff.crash import Crash
    from curry_core.preflight.passes import Pass
    from curry_core.preflight.pipelines import Split

Area = Literal["trace", "loop", "parameters", "modes", "shapes", "data", "influence", "state", "replicas"]

# How a fix is spelled where a backend has no wording of its own.
NEUTRAL_WORDS = {
    "to_eval": "switch the model to evaluation mode",
    "to_train": "switch the model to training mode",
    "dropout": "make the dropout depend on the model's mode",
    "transpose": "a transpose",
    "causal": "give the attention a causal mask",
    "freeze": "mark them as frozen",
    "hold": "build the optimizer from all of the model's parameters, after the model is complete",
    "same_key": "always gets the same key",
    "new_key": "split the key for each step, or fold the step number into it",
    "average": "average the gradients over the replicas before each update",
}


@dataclass(eq=False)
class Optimizer:
    at: Location | None
    steps: int = 0


@dataclass(frozen=True)
class Motion:
    """One step of one parameter, at a fixed subsample of its elements."""

    gradient: np.ndarray
    change: np.ndarray
    update: np.ndarray | None = None  # what the optimizer proposed, where it is separate from applying it


@dataclass(eq=False)
class Parameter:
    name: str
    shape: tuple[int, ...]
    model: str = ""  # the top-level model that holds it
    trainable: bool = True
    in_eval: bool = False
    optimizers: list[Optimizer] = field(default_factory=list)
    created_at: Location | None = None
    written_at: Location | None = None  # the user's last write before training: its initialisation
    applied_at: Location | None = None  # where its update is applied
    registered: bool = True  # False in a layer that the model holds but doesn't list
    in_model: bool = True  # False when only an optimizer still has it
    by_user: bool = True  # False in a model that a library defines
    in_collection: bool = False  # in a list or dict of layers, as experts are
    has_gradient: bool = False
    nonzero_gradient: bool = False
    moved: bool = False
    frozen_at: Location | None = None  # where the user tried to freeze it
    moves_while_frozen: str | None = None  # how
    first_digest: bytes | None = None  # of its first weights, where they come from explicit keys
    identical_units: bool = False  # in its weights and in its gradient, still at the last step
    state_digest: bytes | None = None  # of its last weights and non-zero gradient together
    passed_through: bool = False  # the optimizer hands its raw gradient back as its update
    decay: float | None = None  # update over weight, where the gradient is zero
    motions: list[Motion] = field(default_factory=list)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def at(self) -> Location | None:
        return self.created_at or definition_of(self.name)

    def is_meant_to_learn(self, facts: Facts) -> bool:
        """Trainable, not kept up by other means such as a moving average, and its optimizer is at work."""
        if not self.trainable or (self.moved and not self.has_gradient):
            return False
        if facts.optimizers:
            return any(optimizer.steps or not facts.observed for optimizer in self.optimizers)
        return (
            not facts.observed or bool(self.motions) or any(p.moved for p in facts.parameters if p.model == self.model)
        )


@dataclass(frozen=True)
class Event:
    kind: Literal["backward", "zero", "clip", "step"]
    at: Location | None
    optimizers: frozenset[Optimizer] = frozenset()  # whose parameters it touched
    stale: bool = False  # step: the last step's gradients were still in them
    empty: bool = False  # step or clip: there were no gradients
    scaled: bool = False  # a loss scaler's factor was in the gradients
    in_closure: bool = False


@dataclass(eq=False)
class Loader:
    at: Location | None
    batches: int | None
    shuffled: bool = False
    epochs: int = 0
    steps_per_batch: float = 0.0
    fetched_at: Location | None = None
    sampler_epochs: list[int] = field(default_factory=list)  # of a sampler that shuffles by its epoch number
    workers: int = 0
    batch_size: int | None = None
    held_out: bool = False  # by its name
    repeated_randomness: str | None = None  # what its workers draw from in step with each other


@dataclass
class Schedule:
    at: Location | None
    rates: list[float]  # the learning rate at each step, continued past the check where that is possible
    cyclic: bool = False
    made_at: Location | None = None  # where a scheduler object was made; a function of the step has none
    calls: int = 0  # of that object, once training began
    in_steps: bool = False  # its lengths are evidently given in steps
    in_epochs: bool = False  # they seem to be given in epochs, and it is stepped after every batch
    wants_rise: bool | None = None  # of a scheduler that waits for a plateau


@dataclass
class State:
    """Something that each step should hand to the next: optimizer state or running statistics."""

    kind: Literal["optimizer", "optimizer object", "statistics"]
    at: Location | None
    given: list[bytes] = field(default_factory=list)  # a digest of what each step was given
    changes: bool = True  # a step computes a new value from it


@dataclass(eq=False)
class Draw:
    """One place that draws random numbers from an explicit key."""

    stack: tuple[Location, ...]
    name: str
    in_loss: int  # which loss it belongs to; 0 outside any
    shape: tuple[int, ...] = ()
    keys: list[tuple[int, bytes]] = field(default_factory=list)  # with the step of each


@dataclass(frozen=True)
class Fit:
    """A table after a transformation that was fitted on all of its rows."""

    name: str
    at: Location | None
    digests: frozenset[bytes]
    split_later: bool = False
    rows: int = 0


@dataclass(frozen=True)
class ShapeTrial:
    batch: int
    outputs: tuple[tuple[int, ...], ...] = ()
    error: str | None = None
    at: Location | None = None


@dataclass
class Replica:
    """One rank's or device's view of data-parallel training. Plain values only: it crosses processes."""

    rank: int
    at: Location | None = None
    weights: list[list[float]] = field(default_factory=list)  # a subsample, at each step
    inputs: list[str] = field(default_factory=list)  # a digest, at each pass
    input_at: Location | None = None
    local_gradient: list[float] = field(default_factory=list)  # of a mean loss, at the first step
    applied_gradient: list[float] = field(default_factory=list)
    summed_at: Location | None = None


@dataclass
class Facts:
    words: dict[str, str] = field(default_factory=lambda: dict(NEUTRAL_WORDS))
    unavailable: dict[str, str] = field(default_factory=dict)
    observed: bool = False  # from a running loop, not from one probe
    steps: int = 0
    finished: bool = False  # the script ran to its own end
    loaded: bool = False  # the weights came from a checkpoint
    rounds: int | None = None  # that the outermost loop is set to make
    maximises: bool = False  # an optimizer is set to
    passes: list[Pass] = field(default_factory=list)
    eval_probes: list[Pass] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    events: list[Event] | None = None  # None where gradients aren't kept between steps
    loaders: list[Loader] = field(default_factory=list)
    schedules: list[Schedule] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    unmatched_filters: list[tuple[str, Location | None, list[str]]] | None = None  # clause, line, what is left out
    dangling: list[Parameter] | None = None  # gradients left after two zero_grad calls
    kept_losses: int = 0  # losses of earlier steps that are still alive with their graphs
    wrong_modes: list[tuple[str, str, Location | None]] | None = None  # mode asked for, module, line
    dropping_in_eval: list[str] = field(default_factory=list)  # layers, where there was no batch to run
    error: str | None = None  # what the trial batch raised
    crash: Crash | None = None
    shape_trials: list[ShapeTrial] = field(default_factory=list)
    declared_shape: str | tuple | None = None
    broken_contracts: list[tuple[str, Location | None]] | None = None
    splits: list[tuple[Split, Split]] = field(default_factory=list)  # training and validation, read directly
    fits: list[Fit] = field(default_factory=list)
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # the arrays in the script's variables
    bypassed_sync: list[Location | None] | None = None  # None without a wrapper that syncs gradients
    replicas: list[Replica] = field(default_factory=list)

    def need(self, *areas: Area) -> None:
        for area in areas:
            if area in self.unavailable:
                raise Skip(self.unavailable[area])

    @contextmanager
    def measuring(self, *areas: Area) -> Iterator[None]:
        """A failure inside curry costs the checks that need these areas, and nothing else."""
        try:
            yield
        except Exception as error:
            self.lose(error, *areas)

    def lose(self, error: Exception, *areas: Area) -> None:
        if os.environ.get("CURRY_DEBUG"):
            traceback.print_exception(error)
        reason = str(error) if isinstance(error, Skip) else f"curry could not measure this: {brief(error)}"
        for area in areas:
            self.unavailable.setdefault(area, reason)

    def crashed(self, error: Exception, crash: Crash | None) -> Skip:
        """Note that the trial batch failed, and give the reason to skip what depends on it."""
        self.crash = crash if crash and crash.is_behind(error) else None
        self.error = brief(error)
        return Skip(f"the trial batch fails with {self.error}; fix that first")

    def training(self) -> list[Pass]:
        self.need("trace")
        return require([p for p in self.passes if p.loss], "no loss was differentiated; give a batch and a loss")

    def distinct_training(self) -> list[Pass]:
        """The first training pass of each kind: a GAN has two."""
        return list({p.loss_at: p for p in reversed(self.training())}.values())[::-1]

    def with_known_loss(self) -> list[Pass]:
        runs = [run for run in self.distinct_training() if run.has_known_loss]
        return require(runs, "the loss is fused with a layer, or is not one that curry recognises")

    def evaluations(self) -> list[Pass]:
        self.need("trace")
        found = [p for p in self.passes if not p.loss and p.is_validation]
        return require(found, "no validation was reached; raise --steps until the script validates")

    def loop(self, steps: int = 0) -> list[Event]:
        self.need("loop")
        if self.events is None:
            raise Skip("this framework keeps no gradients between steps")
        self.need_steps(steps)
        return self.events

    def need_steps(self, steps: int) -> None:
        if self.steps < steps:
            raise Skip(f"it takes {steps} steps to tell, and {self.steps} ran")


def require(found: list, reason: str) -> list:
    if not found:
        raise Skip(reason)
    return found


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
