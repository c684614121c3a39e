"""What each rank reports, so that curry can compare them. It adds no communication."""

import os
from typing import Any

import torch

from curry_core.preflight.facts import Replica
from curry_core.preflight.passes import Pass
from curry_core.preflight.samples import digest, subsample
from curry_core.script.observation import Observation
from curry_core.source import Location, user_line
from curry_core.syntax import search
from curry_torch.arrays import rank, to_numpy
from curry_torch.calls import Call
from curry_torch.modules import live_modules
from curry_torch.tracer import Tracer


class ReplicaWatch:
    def __init__(self, observation: Observation, tracer: Tracer) -> None:
        self.observation, self.tracer = observation, tracer
        self.replica: Replica | None = None
        self._tracked: list[torch.Tensor] = []
        self._roots: dict[int, Location | None] = {}  # the modules that training passes called, and where

    def after_backward(self, run: Pass | None, calls: list[Call]) -> None:
        if (own := rank()) is None:
            return
        if self.replica is None:
            self.observation.rank, self.replica = own, Replica(own, user_line())
            self.observation.local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", torch.distributed.get_world_size()))
            self.observation.facts.replicas.append(self.replica)
            graded = [t for t, _ in self.tracer.parameters.values() if t.is_leaf and t.grad is not None]
            self._tracked = [t for t in graded if type(t) is torch.nn.Parameter and not t.grad.is_sparse][-4:]
        if run is None:
            return
        self._roots |= {id(call.module): call.stack[0] if call.stack else None for call in calls if call.learns}
        if run.rows and run.input and self._tracked:
            self.replica.inputs.append(digest(b"".join(run.rows)).hex())
            self.replica.input_at = run.input.loader.at if run.input.loader else run.at
        made = run.loss.producer if run.loss else None
        if not self.observation.facts.steps and made and (made.attrs.get("mean") or made.name == "mean"):
            self.replica.local_gradient = _sample([tensor.grad for tensor in self._tracked])

    def before_step(self, _: Any) -> None:
        if self.replica and self._tracked:
            self.replica.weights.append(_sample(self._tracked))
            if len(self.replica.weights) == 1:
                self.replica.applied_gradient = _sample([tensor.grad for tensor in self._tracked])

    def collect(self) -> None:
        wrappers = [m for m in live_modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel)]
        if self.replica and wrappers:
            unused = [wrapper for wrapper in wrappers if id(wrapper) not in self._roots]
            found = [self._roots[id(m)] for wrapper in unused for m in wrapper.module.modules() if id(m) in self._roots]
            self.observation.facts.bypassed_sync = found
        if self.replica:
            self.replica.summed_at = next(search(r"all_reduce\(.*grad"), None)


def _sample(tensors: list[Any]) -> list[float]:
    return [float(x) for tensor in tensors if tensor is not None for x in to_numpy(subsample(tensor, 16))]
