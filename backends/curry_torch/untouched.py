"""Running a model and leaving no trace on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from curry_core.preflight.pipelines import keep_random_state
from curry_torch.modules import with_unlisted

_BUILT_IN = frozenset(vars(nn.Module()))
_REGISTRIES = ("_buffers", "_parameters", "_modules")


@contextmanager
def untouched(model: nn.Module, extra: list[torch.Tensor]) -> Iterator[Callable[[torch.Tensor], None]]:
    """Inside, the model has no gradients and works on copies of its buffers.

    Weights aren't copied ahead: call the yielded function with any tensor that is about to be written.
    """
    modules = list({id(module): module for module in with_unlisted(model)}.values())
    own = (p for module in modules for p in module._parameters.values() if p is not None)
    weights = list({id(p): p for p in [*own, *extra]}.values())
    attributes = [item for module in modules for item in vars(module).items() if item[0] not in _BUILT_IN]
    owners = {_storage(t): t for t in [*(v for _, v in attributes if isinstance(v, torch.Tensor)), *weights]}
    holders = [value for name, value in attributes if name[0] != "_" and not isinstance(value, int | float)]
    # An optimizer may step in a weight's hooks.
    hooks = [found for weight in weights if (found := getattr(weight, "_post_accumulate_grad_hooks", None))]
    containers = [value for value in holders if type(value) in (list, dict)] + hooks + list(map(vars, modules))
    containers += [value for m in modules for name in _REGISTRIES if isinstance(value := vars(m).get(name), dict)]
    contents = [container.copy() for container in containers]
    gradients = [weight.grad for weight in weights]
    written: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def before_write(tensor: torch.Tensor) -> None:
        if (owner := owners.pop(_storage(tensor), None)) is not None:
            written.append((owner, owner.data, owner.detach().clone()))

    try:
        for module in modules:
            if buffers := module._buffers:
                buffers.update({name: b.detach().clone() for name, b in buffers.items() if b is not None})
        for weight in weights:
            weight.grad = None
        for own_hooks in hooks:
            own_hooks.clear()
        with keep_random_state(*holders):
            yield before_write
    finally:
        for tensor, data, values in written:
            tensor.data = data.copy_(values)
        for weight, gradient in zip(weights, gradients):
            weight.grad = gradient
        for container, content in zip(containers, contents):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


def _storage(tensor: torch.Tensor) -> Any:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain else id(tensor)
