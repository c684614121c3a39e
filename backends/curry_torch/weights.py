"""What happens to each weight over the observed steps."""

import difflib

import torch
from torch import nn

from curry_core.preflight.facts import Parameter
from curry_core.preflight.samples import digest, identical_axes, subsample
from curry_core.syntax import search
from curry_torch.arrays import local, to_numpy
from curry_torch.tracer import Tracer

DIGEST_STEP = 4


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    values = local(tensor)
    return torch.cat([subsample(values, 64).float(), values.sum(dtype=torch.float32)[None]]).nan_to_num()


class WeightWatch:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._first: dict[Parameter, torch.Tensor] = {}
        self._distinct: set[Parameter] = set()

    def after_backward(self) -> None:
        for tensor, parameter in list(self.tracer.parameters.values()):
            if not tensor.requires_grad or not tensor.is_leaf or tensor.is_meta:
                continue
            if parameter not in self._first:
                self._first[parameter] = fingerprint(tensor)
            gradient = tensor.grad
            if gradient is None or tensor.ndim < 2 or gradient.is_sparse or hasattr(tensor, "to_local"):
                continue
            if parameter not in self._distinct:
                axes = identical_axes(tensor.detach())
                parameter.identical_units = bool(axes and axes & identical_axes(gradient))
                if not axes:
                    self._distinct.add(parameter)
            if self.tracer.facts.steps == DIGEST_STEP and (sample := to_numpy(subsample(gradient))).any():
                parameter.state_digest = digest(sample.tobytes() + to_numpy(subsample(tensor)).tobytes())

    def collect(self, tops: list[nn.Module]) -> None:
        for tensor, parameter in self.tracer.parameters.values():
            parameter.trainable = tensor.requires_grad or parameter.has_gradient
            if parameter in self._first:
                parameter.moved |= not torch.equal(
                    self._first[parameter], fingerprint(tensor).to(self._first[parameter])
                )
        for module in (module for top in tops for module in top.modules()):
            for holder in (module, *module.parameters(recurse=False)):
                for name, value in vars(holder).items():
                    if value is False and difflib.get_close_matches(name, ["requires_grad"], cutoff=0.85):
                        self._mark_unfrozen(holder, name)

    def _mark_unfrozen(self, holder: nn.Module | torch.Tensor, name: str) -> None:
        for tensor in holder.parameters() if isinstance(holder, nn.Module) else [holder]:
            if (parameter := self.tracer.parameter_of(tensor)).moved and tensor.requires_grad:
                parameter.frozen_at = next(search(rf"\.{name}\s*=\s*False"), None)
                parameter.moves_while_frozen = f"setting `{name}` on a {type(holder).__name__} has no effect"
