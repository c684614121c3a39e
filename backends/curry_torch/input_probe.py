"""What each of a model's inputs is worth: the loss again, with that input shuffled across the batch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from curry_core.health.inputs import is_content
from curry_core.health.run import Run
from curry_core.nested import leaves, map_leaves
from curry_core.patching import Patches
from curry_torch import graph
from curry_torch.arrays import tensors_in
from curry_torch.untouched import untouched

_LOSSES: dict[str, Callable] = {
    "NllLoss": F.cross_entropy,
    "MseLoss": F.mse_loss,
    "SmoothL1Loss": F.smooth_l1_loss,
    "HuberLoss": F.huber_loss,
    "BinaryCrossEntropyWithLogits": F.binary_cross_entropy_with_logits,
    "BinaryCrossEntropy": F.binary_cross_entropy,
}


def takes_several_inputs(model: torch.nn.Module) -> bool:
    """Worth a look: anything but a plain stack of layers, which takes one tensor."""
    return not type(model).__module__.startswith("torch.nn")


class InputProbe:
    """Catches the arguments of one forward pass. Nothing is stored on a module, so the model still pickles."""

    def __init__(self, run: Run, models: list[torch.nn.Module]) -> None:
        self.run = run
        self._candidates = {id(m) for model in models for m in (model, *model.children()) if takes_several_inputs(m)}
        self._call: tuple[torch.nn.Module, tuple, dict] | None = None
        self._patches = Patches()
        if self._candidates:
            self._patches.around(torch.nn.Module, "_call_impl", self._catch)

    def _catch(self, original: Callable, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._call is None and id(module) in self._candidates and torch.is_grad_enabled():
            self._call = module, args, kwargs
        return original(module, *args, **kwargs)

    def close(self) -> None:
        self._patches.close()

    def costs(self, nodes: dict[Any, list[Any]]) -> dict[str, torch.Tensor] | None:
        """None where there is nothing to probe, now or later."""
        self.close()
        if self._call is None:
            return None
        model, args, kwargs = self._call
        named = inspect.signature(model.forward).bind(*args, **kwargs).arguments
        found = [
            (name, t)
            for name, t in leaves(named)
            if torch.is_tensor(t) and t.ndim and is_content(name.rpartition(".")[2])
        ]
        inputs = {name: t for name, t in found if len(t) == len(found[0][1]) >= 8}
        if len(inputs) < 2:
            return None
        heads = [(graph.kind_of(node), graph.saved(node, "target")) for node in nodes if graph.kind_of(node) in _LOSSES]

        def loss_with(shuffled: Any) -> torch.Tensor | None:
            own = map_leaves(
                lambda t: t.detach().roll(len(t) // 2, 0) if t is shuffled else t.detach().clone(),
                (args, kwargs),
                torch.is_tensor,
            )
            # A fresh guard each time gives every trial the same dropout masks.
            with untouched(model, []) as before_write, torch.no_grad(), _Guard(before_write):
                return _loss_of(tensors_in([model.forward(*own[0], **own[1])]), heads)

        if (base := loss_with(None)) is None:
            self.run.cannot_see("inputs", "the loss is not one that curry can compute again")
            return None
        return {name: loss_with(tensor) - base for name, tensor in inputs.items()}


class _Guard(torch.overrides.TorchFunctionMode):
    def __init__(self, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        from curry_torch.op_kinds import describe

        if args and torch.is_tensor(args[0]) and (describe(func).in_place or describe(func).name == "set_data"):
            self._before_write(args[0])
        return func(*args, **(kwargs or {}))


def _loss_of(outputs: list[torch.Tensor], heads: list[tuple[str, torch.Tensor | None]]) -> Any:
    if outputs and not outputs[0].ndim:
        return outputs[0]
    if len(heads) != 1 or not outputs or (target := heads[0][1]) is None:
        return None
    output, classes = outputs[0].float(), heads[0][0] == "NllLoss"
    if output.numel() != target.numel() * (output.shape[-1] if classes else 1):
        return None
    if heads[0][0] == "BinaryCrossEntropy":
        output = output.clamp(0, 1)
    return _LOSSES[heads[0][0]](output.reshape(target.numel(), -1) if classes else output.reshape(target.shape), target)
