"""One sample's statistics, gathered on the device over the course of a step."""

import gc
from typing import Any

import torch

from curry_core.health import statistics
from curry_core.health.run import Run
from curry_core.health.statistics import Packet, block_of, effective_rank, rows_of
from curry_core.syntax import definition_of
from curry_torch import graph
from curry_torch.arrays import local
from curry_torch.modules import made_at, unwrapped


class Names:
    """Weights' places in the run's table of layers."""

    def __init__(self, run: Run, model: torch.nn.Module | None) -> None:
        self.run = run
        self.models = [unwrapped(model)] if model is not None else []
        self._given = model is not None
        self._places: dict[int, tuple[torch.Tensor, int]] = {}
        self._searches = 0

    def place_of(self, weight: torch.Tensor, adopt: bool = False) -> int | None:
        """With `adopt`, a weight that no model holds gets a name too."""
        if id(weight) not in self._places and self._searches < 2 + adopt:
            self._search()
        if id(weight) not in self._places and adopt and len(self._places) < 10_000:
            self._places[id(weight)] = weight, self.run.layer(f"weight {len(self._places) + 1} {tuple(weight.shape)}")
        return self._places[id(weight)][1] if id(weight) in self._places else None

    def _search(self) -> None:
        self._searches += 1
        if not self._given:
            modules = [
                item
                for item in gc.get_objects()
                if issubclass(type(item), torch.nn.Module) and "_modules" in vars(item)
            ]
            inner = {id(child) for module in modules for child in module._modules.values()}
            tops = (unwrapped(module) for module in modules if id(module) not in inner)
            self.models = list(
                {id(top): top for top in tops if any(p.requires_grad for p in top.parameters())}.values()
            )
        for number, model in enumerate(self.models):
            label = type(model).__name__ + (
                str(number) if sum(type(other) is type(model) for other in self.models) > 1 else ""
            )
            for path, module in model.named_modules(prefix=label if len(self.models) > 1 else ""):
                for own, weight in module.named_parameters(recurse=False):
                    if (
                        id(weight) not in self._places
                        and not torch.nn.parameter.is_lazy(weight)
                        and weight.ndim > 1
                        and weight.requires_grad
                    ):
                        name = (path or label) if own == "weight" else f"{path}.{own}".strip(".")
                        sharded = any(placement.is_shard() for placement in getattr(weight, "placements", ()))
                        at = made_at(module) or definition_of(name)
                        place = self.run.layer(name, at, model=label, sharded=sharded)
                        self._places[id(weight)] = weight, place


def _channels_last(tensor: torch.Tensor, use: graph.Use) -> torch.Tensor:
    if use.kind != "Convolution" or tensor.ndim < 3:
        return tensor if tensor.ndim > 1 else tensor[None]
    flat = tensor[:32].flatten(2)
    return flat[:, :, :: max(1, len(flat) * flat.shape[2] // (2 * statistics.ROWS)) | 1].transpose(1, 2)


def _squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    norms = torch._foreach_norm(tensors, 2, dtype=torch.float64 if tensors[0].dtype is torch.float64 else torch.float32)
    return torch.stack(
        [norm if norm.device == norms[0].device else norm.to(norms[0].device) for norm in norms]
    ).square()


class Sampling:
    def __init__(self, run: Run, names: Names, deep: bool) -> None:
        self.run, self.names, self.deep = run, names, deep
        self.packet = Packet()
        self.saw_graph = False
        self.uses: list[graph.Use] = []
        self._weights: dict[int, torch.Tensor] = {}
        self._blocks: list[torch.Tensor] = []

    def read_graph(self, nodes: dict[Any, list[Any]]) -> None:
        self.saw_graph, self.uses = True, graph.uses_in(nodes)
        places = {use: place for use in self.uses if (place := self.names.place_of(use.weight)) is not None}
        inputs: dict[int, torch.Tensor] = {}
        for depth, (use, place) in enumerate(places.items()):
            layer = self.run.layers[place]
            if self.deep or not self.run.step:
                reader = places.get(use.reader) if use.reader else None
                layer.hidden |= reader is not None and self.run.layers[reader].model == layer.model
                layer.depth, layer.upstream = depth, places.get(use.upstream) if use.upstream else None
            if (given := use.input) is not None:
                inputs[place] = given[:: max(1, len(given) // (4 if given.ndim > 2 else 32))]
                self.packet.entries["input_count", place] = inputs[place].numel()
            self._read_output(use, place, given)
        if inputs:
            self.packet.entries["input_sq", tuple(inputs)] = _squares(list(inputs.values()))
        elif any("Compiled" in graph.kind_of(node) for node in nodes):
            self.run.cannot_see("activations", "torch.compile hides the activations; run uncompiled once to check them")
        elif self.uses:
            self.run.cannot_see("activations", "activation checkpointing or sharding hides the activations")

    def _read_output(self, use: graph.Use, place: int, given: torch.Tensor | None) -> None:
        layer, output = self.run.layers[place], None
        if use.activation and (output := graph.saved(*use.activation[1:])) is not None:
            layer.activation, output = use.activation[0], _channels_last(output, use)
            self.packet.add(
                place, statistics.activation_statistics(layer.activation, rows_of(output).float(), self.deep)
            )
            if self.deep:
                use.activation[1].register_prehook(lambda gradients: self._read_gradient(use, place, gradients[0]))
        if self.deep and (groups := self.run.config.groups.get(layer.name)):
            if output is None and given is not None and given.ndim == 2 and given.shape[1] == use.weight.shape[1]:
                output = rows_of(given, None).float() @ use.weight.float().T
            if output is not None:
                self.packet.add(
                    "similarity", statistics.group_statistics(layer.name, rows_of(output, None).float(), groups)
                )

    def _read_gradient(self, use: graph.Use, place: int, gradient: torch.Tensor | None) -> None:
        with self.run.guarded():
            if gradient is not None:
                rows = rows_of(_channels_last(gradient.detach(), use))
                self.packet.entries["gradient_by_channel", place] = (rows != 0).sum(0)

    def before_update(self, tensors: list[torch.Tensor]) -> None:
        matrices = [t for t in tensors if t.ndim > 1 and t.requires_grad and t.is_floating_point() and local(t).numel()]
        self._weights = {place: t for t in matrices if (place := self.names.place_of(t, adopt=True)) is not None}
        if self._weights:
            weights = list(map(local, self._weights.values()))
            self._blocks = [block_of(weight).to(torch.float32, copy=True) for weight in weights]
            self.packet.entries["weight_sq", tuple(self._weights)] = _squares(weights)
            self.packet.entries["block_sq", tuple(self._weights)] = _squares(self._blocks)

    def read_gradients(self, scale: torch.Tensor | None) -> None:
        if gradients := {place: local(t.grad) for place, t in self._weights.items() if t.grad is not None}:
            squares = _squares(list(gradients.values()))
            self.packet.entries["gradient_sq", tuple(gradients)] = (
                squares if scale is None else squares / scale.square()
            )

    def after_update(self) -> None:
        if self._weights:
            torch._foreach_sub_(self._blocks, [block_of(local(weight)) for weight in self._weights.values()])
            self.packet.entries["update_sq", tuple(self._weights)] = _squares(self._blocks)
            for place, change in zip(self._weights, self._blocks) if self.deep else ():
                self.packet.entries["update_rank", place] = effective_rank(change)
