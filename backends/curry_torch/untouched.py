"""Running a model and leaving no trace on it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from curry_core.preflight.pipelines import keep_random_state
from curry_torch.modules import unlisted


@contextmanager
def untouched(model: nn.Module, extra: list[torch.Tensor]) -> Iterator[Callable[[torch.Tensor], None]]:
    """Inside, the model has no gradients and works on copies of its buffers.

    Weights aren't copied ahead: call the yielded function with any tensor that is about to be written.
    """
    modules = list(model.modules())
    modules += [
        m for owner in modules for _, item in unlisted(owner) if isinstance(item, nn.Module) for m in item.modules()
    ]
    weights = list({id(p): p for p in [*(p for m in modules for p in m.parameters(recurse=False)), *extra]}.values())
    plain = [v for m in modules for v in vars(m).values() if isinstance(v, torch.Tensor)]
    owners = {_storage(tensor): tensor for tensor in plain + weights}
    holders = [
        value
        for m in modules
        for name, value in vars(m).items()
        if name[0] != "_" and not isinstance(value, int | float)
    ]
    with keep_random_state(*holders), ExitStack() as undo:

        def before_write(tensor: torch.Tensor) -> None:
            if (owner := owners.pop(_storage(tensor), None)) is not None:
                undo.callback(_put_back, owner, owner.data, owner.detach().clone())

        for module in {id(m): m for m in modules}.values():
            undo.callback(_restore, vars(module), dict(vars(module)))
            for name, value in vars(module).items():
                if type(value) in (list, dict) and (name[0] != "_" or name in ("_buffers", "_parameters", "_modules")):
                    undo.callback(_restore, value, value.copy())
            module._buffers.update({name: b.detach().clone() for name, b in module._buffers.items() if b is not None})
        for weight in weights:
            undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
            if hooks := getattr(weight, "_post_accumulate_grad_hooks", None):  # an optimizer may step in them
                undo.callback(_restore, hooks, dict(hooks))
                hooks.clear()
        yield before_write


def _storage(tensor: torch.Tensor) -> Any:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if plain else id(tensor)


def _put_back(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    tensor.data = data.copy_(values)


def _restore(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)
