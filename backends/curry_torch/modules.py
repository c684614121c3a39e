"""Which module is running, where it was made, and what its parameters are called."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from typing import Any, cast

import torch
from torch import nn

from curry_core.preflight.facts import Parameter
from curry_core.source import Location, is_user_file, location_of, user_frames

_made: dict[int, tuple[weakref.ref, Location | None]] = {}  # by identity: a module may define its own equality


def note_creation(module: nn.Module, *_: Any, **__: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    outside = (f for f in user_frames() if not (f.f_code.co_name == "__init__" and f.f_locals.get("self") is module))
    key = id(module)
    _made[key] = weakref.ref(module, lambda _: _made.pop(key, None)), next(map(location_of, outside), None)


def made_at(module: nn.Module) -> Location | None:
    return _made[id(module)][1] if id(module) in _made else None


def live_modules() -> list[nn.Module]:
    return [module for reference, _ in list(_made.values()) if (module := reference()) is not None]


def _author(module: nn.Module) -> str:
    return _author_of(cast(Hashable, type(module)))


@cache
def _author_of(kind: Any) -> str:
    if kind.__module__.startswith("torch."):
        return "torch"
    forward = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return "user" if kind.__module__ == "__main__" or (forward and is_user_file(forward.co_filename)) else "library"


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


class ModuleStack:
    def __init__(self) -> None:
        self.top: tuple[str, dict[str, Any]] = ("", {})  # the running module's path, and what its operations inherit
        self.roots: dict[int, nn.Module] = {}
        self.strays: dict[int, tuple[nn.Module, nn.Module]] = {}  # called by a module that doesn't list them
        self._names: dict[int, str] = {}
        self._stack: list[tuple[nn.Module, tuple[str, dict[str, Any]]]] = []

    @property
    def depth(self) -> int:
        return len(self._stack)

    def has_weights(self, module: nn.Module) -> bool:
        if id(module) not in self.roots and any(m._parameters or unlisted(m) for m in module.modules()):
            if all(p is None for m in module.modules() for p in m._parameters.values()) and _author(module) == "torch":
                return False
            self.roots[id(module)] = module
            for name, child in unwrapped(module).named_modules():
                self._names.setdefault(id(child), name or type(child).__name__)
        return id(module) in self.roots

    def models(self) -> list[nn.Module]:
        """The roots, and the user's own modules that they reach only through a closure or a global."""
        held = {id(m) for root in self.roots.values() for m in with_unlisted(root)}
        apart = [m for m, _ in self.strays.values() if id(m) not in held and _author(m) == "user"]
        return [*self.roots.values(), *(m for m in apart if any(p.requires_grad for p in m.parameters()))]

    def push(self, module: nn.Module) -> None:
        parent = self._stack[-1][0] if self._stack else None
        self._stack.append((module, self.top))
        if parent is not None and id(module) not in self._names and len(self.strays) < 1000:
            self.strays[id(module)] = module, parent
        author, extra = _author(module), {}
        if author == "torch":
            extra = {key: self.top[1][key] for key in ("in_library",) if key in self.top[1]}
            if at := made_at(module):
                extra |= {"layer_at": at} | ({"made_at": at} if isinstance(parent, nn.Sequential) else {})
        elif author == "library":
            extra = {"in_library": True}
        self.top = self._names.get(id(module), type(module).__name__), extra

    def pop(self) -> None:
        self.top = self._stack.pop()[1]


def unlisted(module: nn.Module) -> list[tuple[str, Any]]:
    """Layers and trainable tensors that a module keeps in plain attributes, lists and dicts."""
    found = []
    for name, value in vars(module).items():
        if name[0] == "_" or type(value) in (int, float, bool, str):
            continue
        many = isinstance(value, list | tuple | dict)
        items = (value.items() if isinstance(value, dict) else enumerate(value[:256])) if many else [(None, value)]
        for key, item in items:
            if (many and isinstance(item, nn.Module)) or (
                isinstance(item, torch.Tensor) and item.requires_grad and item.is_leaf
            ):
                found.append((name if key is None else f"{name}.{key}", item))
    return found


def with_unlisted(model: nn.Module) -> list[nn.Module]:
    listed = list(model.modules())
    others = (item for owner in listed for _, item in unlisted(owner) if isinstance(item, nn.Module))
    return listed + [module for item in others for module in item.modules()]


def top_modules(roots: Iterable[nn.Module], known: Iterable[nn.Module]) -> list[nn.Module]:
    """The outermost modules that hold the ones that ran."""
    ran = {id(unwrapped(root)): unwrapped(root) for root in roots}
    candidates = {id(unwrapped(module)): unwrapped(module) for module in known} | ran
    held = {id(child) for module in candidates.values() for child in module.modules() if child is not module}
    return [m for key, m in candidates.items() if key not in held and any(id(child) in ran for child in m.modules())]


def describe_parameters(
    tops: list[nn.Module], stack: ModuleStack, parameter_of: Callable[[torch.Tensor], Parameter]
) -> None:
    for index, top in enumerate(tops):
        label = f"{type(top).__name__}#{index}"
        for name, owner, tensor, chain in _walk(
            top, type(top).__name__ if len(tops) > 1 or not top._modules else "", ()
        ):
            parameter = parameter_of(tensor)
            if parameter.in_model:
                continue
            parameter.name, parameter.model, parameter.in_model, parameter.in_eval = name, label, True, not top.training
            parameter.created_at = parameter.created_at or (made_at(owner) if _author(owner) != "user" else None)
            parameter.by_user = not any(_author(module) == "library" for module in (*chain, owner))
            parameter.in_collection = any(isinstance(module, nn.ModuleList | nn.ModuleDict) for module in chain)
    for index, top in enumerate(tops):
        loose = [(f"{path}.{name}".strip("."), item) for path, m in top.named_modules() for name, item in unlisted(m)]
        loose += [
            (type(m).__name__, m)
            for m, parent in stack.strays.values()
            if _author(m) == "torch" and made_at(m) and _is_made_in_forward(m, parent)
        ]
        for name, item in loose:
            for own, tensor in item.named_parameters(name) if isinstance(item, nn.Module) else [(name, item)]:
                if not (parameter := parameter_of(tensor)).in_model:
                    parameter.name, parameter.model = own, f"{type(top).__name__}#{index}"
                    parameter.in_model, parameter.registered = True, False
                    parameter.created_at = made_at(item) if isinstance(item, nn.Module) else parameter.created_at


def _is_made_in_forward(module: nn.Module, parent: nn.Module) -> bool:
    code, at = getattr(type(parent).forward, "__code__", None), made_at(module)
    return bool(code and at and at.file == code.co_filename and at.line in {line for *_, line in code.co_lines()})


def _walk(module: nn.Module, path: str, chain: tuple) -> Iterator[tuple[str, nn.Module, torch.Tensor, tuple]]:
    for name, tensor in module.named_parameters(path, recurse=False):
        yield name, module, tensor, chain
    for name, child in module.named_children():
        yield from _walk(child, f"{path}.{name}".strip("."), (*chain, module))


def wrong_modes(model: nn.Module, stack: ModuleStack) -> list[tuple[str, str, Location | None]]:
    """Leaves the model in evaluation mode. Once it has run, an unlisted layer counts only if it ran too."""
    layers = {id(m): (name or type(m).__name__, m) for name, m in model.named_modules()}
    for path, owner in list(layers.values()):
        for name, item in unlisted(owner):
            if isinstance(item, nn.Module):
                modal = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)
                layers |= {
                    id(m): (n, m)
                    for n, m in item.named_modules(prefix=f"{path}.{name}")
                    if isinstance(m, modal) and id(m) not in layers and (id(m) in stack.strays or not stack.roots)
                }
    overrides = [
        type(m).train
        for _, m in layers.values()
        if type(m).train is not nn.Module.train and hasattr(type(m).train, "__code__")
    ]
    at = next(
        (
            Location(f.__code__.co_filename, f.__code__.co_firstlineno)
            for f in overrides
            if is_user_file(f.__code__.co_filename)
        ),
        None,
    )
    model.eval()
    model.train()
    frozen = not any(p.requires_grad for p in model.parameters())
    found = [] if model.training or frozen else [("train", type(model).__name__, at)]
    model.eval()
    return found + [("eval", name, at or made_at(m)) for name, m in layers.values() if m.training]
