"""One set of parameters over the observed steps, from the values that each step sends to the host."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from curry_core.preflight.facts import Motion, Optimizer, Parameter, Replica, State
from curry_core.preflight.samples import digest, identical_axes, subsample
from curry_core.source import Location
from curry_jax.arrays import everywhere, to_numpy
from curry_jax.optimizers import probe_updates

LARGE = 1 << 18


def spread(leaves: Any) -> list[np.ndarray]:
    return [np.array(to_numpy(subsample(np.asarray(leaf))), np.float64) for leaf in leaves]


def thinned(leaf: Any) -> Any:
    """What `spread` will keep of a large array, picked on the device. Small ones aren't worth compiling for."""
    return subsample(everywhere(leaf)) if np.size(leaf) > LARGE else leaf


@dataclass
class Snapshot:
    """One differentiation, on one device."""

    device: int
    loss: float
    weights: list[np.ndarray]
    gradients: list[np.ndarray]
    nonzero: list[bool]
    identical: list[bool]
    applied: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # by leaf: gradient in, update out


def snapshot(device: int, loss: float, weights: list[np.ndarray], gradients: list[np.ndarray]) -> Snapshot:
    identical = [
        bool(w.size and (axes := identical_axes(to_numpy(w))) and axes & identical_axes(to_numpy(g)))
        for w, g in zip(weights, gradients)
    ]
    return Snapshot(device, loss, spread(weights), spread(gradients), [bool(g.any()) for g in gradients], identical)


@dataclass(eq=False)
class Updater:
    facts: Optimizer
    state: State
    init: Any
    update: Any
    tree: Any
    leaves: list[int]  # which of the history's it updates


@dataclass(eq=False)
class History:
    parameters: list[Parameter]
    at: Location | None  # of the differentiation
    called_at: Location | None = None  # of the step, from the loop
    mean_loss: bool = False
    snapshots: dict[int, list[Snapshot]] = field(default_factory=dict)  # by device
    updaters: dict[Any, Updater] = field(default_factory=dict)

    def add(self, new: Snapshot) -> bool:
        """Whether its weights differ from the last ones."""
        own = self.snapshots.setdefault(new.device, [])
        own.append(new)
        return len(own) < 2 or not all(np.array_equal(a, b) for a, b in zip(own[-2].weights, new.weights))

    def describe(self, suspects_decay: bool) -> None:
        steps = self.snapshots[0]
        for index, parameter in enumerate(self.parameters):
            parameter.applied_at = self.called_at or self.at
            parameter.has_gradient = parameter.trainable
            parameter.nonzero_gradient = any(step.nonzero[index] for step in steps)
            parameter.identical_units = steps[-1].identical[index]
            if len(parameter.shape) > 1 and len(np.unique(steps[0].weights[index])) > 8:
                parameter.first_digest = digest(steps[0].weights[index].tobytes())
            for before, after in pairwise(steps):
                gradient, update = before.applied.get(index, (before.gradients[index], None))
                parameter.motions.append(Motion(gradient, after.weights[index] - before.weights[index], update))
            parameter.moved = any(motion.change.any() for motion in parameter.motions)
            if len(parameter.shape) > 1 and 0 < np.abs(steps[-1].gradients[index]).sum() < np.inf:
                parameter.state_digest = digest(
                    steps[-1].weights[index].tobytes() + steps[-1].gradients[index].tobytes()
                )
        for updater in self.updaters.values():
            held = [self.parameters[index] for index in updater.leaves]
            for parameter in held:
                parameter.optimizers.append(updater.facts)
                first = parameter.motions[0] if parameter.motions else None
                if first and first.update is not None and first.gradient.any():
                    parameter.passed_through = np.array_equal(first.update, first.gradient)
            if suspects_decay or not all(parameter.nonzero_gradient for parameter in held):
                self._probe(updater, held)
        for parameter in self.parameters if self.updaters else ():
            parameter.trainable &= bool(parameter.optimizers)  # its gradient is set aside on purpose

    def _probe(self, updater: Updater, held: list[Parameter]) -> None:
        try:
            responses = probe_updates(updater.init, updater.update, updater.tree, [p.shape for p in held])
        except (TypeError, ValueError):
            return  # it needs further arguments, or the real shapes
        for parameter, response in zip(held, responses):
            parameter.trainable &= not response.frozen
            parameter.decay = response.decay

    def replicas(self) -> list[Replica]:
        if len(self.snapshots) < 2:
            return []
        firsts = [steps[0] for steps in self.snapshots.values()]
        # Differentiating a local loss with respect to replicated weights sums over the devices by itself.
        presummed = all(map(np.array_equal, firsts[0].gradients, firsts[1].gradients))
        found = []
        for device, steps in sorted(self.snapshots.items()):
            replica = Replica(
                device, self.at, [np.concatenate([w[:16] for w in step.weights[-4:]]).tolist() for step in steps]
            )
            first = steps[0]
            if first.applied and self.mean_loss and len({first.loss for first in firsts}) > 1:
                local = np.concatenate([first.gradients[index][:16] for index in first.applied])
                replica.local_gradient = (local / len(firsts) if presummed else local).tolist()
                replica.applied_gradient = np.concatenate([pair[0][:16] for pair in first.applied.values()]).tolist()
            found.append(replica)
        return found
