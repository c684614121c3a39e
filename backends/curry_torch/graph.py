"""Reads a sampled step's activations out of autograd's graph.

The graph has saved them for the backward pass anyway. So the forward pass needs no hook, in-place and
functional activations are seen like any other, and nothing is recompiled.
"""

from dataclasses import dataclass
from typing import Any

import torch

_RELAYS = frozenset({"T", "Transpose", "Permute", "ToCopy", "View", "UnsafeView", "Reshape", "Expand", "Alias"})
_INPUTS = {"Addmm": "mat1", "Mm": "self", "Convolution": "input"}
_ACTIVATIONS = {"Relu": ("relu", "result"), "Tanh": ("tanh", "result"), "Sigmoid": ("sigmoid", "result")}
_ACTIVATIONS |= dict.fromkeys(("Gelu", "Silu", "Mish"), ("smooth_relu", "self"))
_kinds: dict[type, str] = {}
hooks_in_use: set[type] = set()  # torch 2.9 can't say which saved tensors have hooks, so then any use counts


def note_hooks(hooks: Any) -> None:
    hooks_in_use.add(type(hooks))


@dataclass(eq=False)
class Use:
    """The first use of a weight matrix in the graph."""

    weight: torch.Tensor
    node: Any
    kind: str
    upstream: "Use | None"  # unless a normalisation lies between
    reader: "Use | None" = None  # a later layer that reads it
    activation: tuple[str, Any, str] | None = None  # its kind, its node, and which tensor that saved

    @property
    def input(self) -> torch.Tensor | None:
        return saved(self.node, _INPUTS[self.kind]) if self.kind in _INPUTS else None


def kind_of(node: Any) -> str:
    if type(node) not in _kinds:
        _kinds[type(node)] = type(node).__name__.partition("Backward")[0]
    return _kinds[type(node)]


def saved(node: Any, name: str) -> torch.Tensor | None:
    """None where reading it would run the user's code, as under activation checkpointing."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or getattr(raw, "unpack_hook", bool(hooks_in_use)):
        return None
    tensor = getattr(node, f"_saved_{name}")
    return (
        tensor.detach() if type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.numel() else None
    )


def nodes_of(loss: torch.Tensor) -> dict[Any, list[Any]]:
    """Each node with the nodes that feed it, in the order they ran."""
    feeds: dict[Any, list[Any]] = {}
    stack = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        if (node := stack.pop()) not in feeds:
            feeds[node] = [earlier for earlier, _ in node.next_functions if earlier is not None]
            stack += feeds[node]
    return dict(sorted(feeds.items(), key=lambda item: item[0]._sequence_nr() if item[1] else -1))


def uses_in(nodes: dict[Any, list[Any]]) -> list[Use]:
    weights: dict[Any, torch.Tensor] = {}
    uses: dict[int, Use] = {}
    latest: dict[Any, tuple[int, Use, bool]] = {}  # the nearest layer upstream, and whether it was normalised since
    for order, (node, feeds) in enumerate(nodes.items()):
        kind = kind_of(node)
        if not feeds:
            if kind == "AccumulateGrad" and node.variable.ndim > 1:
                weights[node] = node.variable
            continue
        if kind in _RELAYS and feeds[0] in weights:
            weights[node] = weights[feeds[0]]
            continue
        before = None
        for feed in feeds:
            if feed in latest and (before is None or latest[feed][0] > before[0]):
                before = latest[feed]
        own = [weights[feed] for feed in feeds if feed in weights]
        for weight in own:
            use = uses.setdefault(id(weight), Use(weight, node, kind, before[1] if before and not before[2] else None))
            latest[node] = order, use, False
            if before and before[1] is not use:
                before[1].reader = use
        if before and not own:
            latest[node] = before[0], before[1], before[2] or "Norm" in kind or kind == "Rsqrt"
            if kind in _ACTIVATIONS and before[1].activation is None:
                before[1].activation = _ACTIVATIONS[kind][0], node, _ACTIVATIONS[kind][1]
    return list(uses.values())
