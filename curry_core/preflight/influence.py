"""Which inputs one row of the prediction depends on, measured by its gradient.

On a healthy model the gradient to other samples, and to later positions, is exactly zero. So no tolerance is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from curry_core.preflight.passes import Head, Pass
from curry_core.trace import LAYERS, Kind, Op, Value, lineage, upstream

Touched = tuple[np.ndarray, ...]  # for each axis, the indices at which the gradient isn't zero

# probe(output, index, sources, watched, reduce): differentiate a random mix of `output[index]`, with batch statistics
# held fixed. Returns `reduce(value, gradient != 0)` for each source, and each watched value, that the gradient reaches.
Probe = Callable[[Value, tuple, list[Value], list[Value], Callable[[Value, Any], Any]], dict[Value, Any]]

SHIFT_SHARE = 0.97
_REARRANGES = frozenset({Kind.RESHAPE, Kind.COPY, Kind.TRANSPOSE})


@dataclass(frozen=True)
class Alignment:
    """A token input whose later tokens are the targets."""

    op: Op
    shift: int
    time_axis: int
    targets: np.ndarray  # (batch, time) or (time, batch), as the input is


@dataclass
class Influence:
    batch: int = 0
    position: int | None = None
    mixed: bool | None = None  # None where the batch axis couldn't be told
    sees_future: bool | None = None
    alignments: list[Alignment] = field(default_factory=list)
    touched: dict[Value, Touched] = field(default_factory=dict)  # every value's, only where something looks wrong


def measure_influence(run: Pass, probe: Probe, to_numpy: Callable[[Any], np.ndarray]) -> None:
    head = max(run.heads, key=lambda head: head.prediction.size, default=None)
    output = head.prediction if head else _last_layer_output(run)
    if output is None or not output.shape or not output.size:
        return
    needed = upstream([output], follow=lambda value: value.weighted)
    entries = [(op, value) for op, value in run.entries if op in needed]
    if not entries:
        return
    influence = Influence(alignments=_alignments(head, entries) if head else [])
    index = _probed_row(output, head, influence)
    # Token ids have no gradient: their embeddings stand in for them.
    carriers = {value: value if value.is_float else op.outputs[0] for op, value in entries}
    sources = list(carriers.values())
    masks = probe(output, index, sources, [], lambda _, mask: to_numpy(mask))
    masks = {value: _on_input(masks[carrier], value) for value, carrier in carriers.items() if carrier in masks}
    main = entries[0][1]
    if main not in masks or not masks[main].any():
        return
    rows = output.size // (head.classes or 1) if head and head.classes else output.shape[0]
    earlier = _before_rearranging(main, masks[main])
    *_, root = earlier
    influence.batch = output.shape[0] if output.shape[0] in root.shape[:-1] or rows % root.shape[0] else root.shape[0]
    if influence.batch > 1 and influence.batch in root.shape:
        influence.mixed = not _one_sample(earlier[root], influence.batch, output, rows, root)
    verdicts = [
        bool(np.moveaxis(masks[value], a.time_axis, 0)[influence.position + 1 :].any())
        for a in influence.alignments
        for value in a.op.inputs
        if value in masks and influence.position is not None
    ]
    influence.sees_future = all(verdicts) if verdicts else None
    if influence.mixed or (influence.sees_future and influence.alignments[0].shift == 1):
        watched = [value for op in needed for value in op.outputs if value.is_float and value.shape]
        found = probe(output, index, sources, watched, lambda _, mask: tuple(map(to_numpy, axes_touched(mask))))
        influence.touched = found | {value: axes_touched(mask) for value, mask in earlier.items()}
    run.influence = influence


def _before_rearranging(entry: Value, mask: np.ndarray) -> dict[Value, np.ndarray]:
    """The input's mask in each of the layouts that the input had before it met any weight."""
    masks = {entry: mask}
    for later, value in pairwise(lineage(entry, _REARRANGES)):
        moved = later.producer and later.producer.kind is Kind.TRANSPOSE
        if len(value.shape) < 2 or value.size != later.size or (moved and len(set(value.shape)) < len(value.shape)):
            break
        mask = mask.transpose([later.shape.index(size) for size in value.shape]) if moved else mask.reshape(value.shape)
        masks[value] = mask
    return masks


def axes_touched(mask: Any) -> tuple[Any, ...]:
    rank = len(mask.shape)
    return tuple(mask.any(tuple(a for a in range(rank) if a != axis)) if rank > 1 else mask for axis in range(rank))


def _last_layer_output(run: Pass) -> Value | None:
    return next((op.outputs[0] for op in reversed(run.needed) if op.kind in LAYERS and op.outputs), None)


def _on_input(mask: np.ndarray, value: Value) -> np.ndarray:
    if mask.size % value.size:
        return np.zeros(value.shape, bool)  # a bag of embeddings: its tokens can't be told apart
    return np.reshape(mask.reshape(value.size, -1).any(1), value.shape)


def _one_sample(mask: np.ndarray, batch: int, output: Value, rows: int, root: Value) -> bool:
    touched = axes_touched(mask)
    if touched[mask.shape.index(batch)].sum() == 1:
        return True
    per_position = mask.ndim > 1 and (
        rows == mask.shape[0] * mask.shape[1] or mask.shape[1] in output.shape[: max(1, len(output.shape) - 1)]
    )
    time_major = per_position and mask.shape[1] > 1
    from_a_loader = root.loader and root.loader.batch_size == root.shape[0] not in root.shape[1:2]
    return time_major and touched[1].sum() == 1 and not from_a_loader


def _alignments(head: Head, entries: list[tuple[Op, Value]]) -> list[Alignment]:
    targets = head.target_values
    if targets is None or targets.dtype != np.int64 or not head.classes:
        return []
    found = []
    for op, value in entries:
        tokens = value.sample.values if value.sample else None
        if tokens is not None and tokens.dtype == np.int64 and tokens.ndim == 2:
            candidates = (
                _align(op, tokens, targets, head.classes, shift, axis) for shift in (1, 0, 2) for axis in (1, 0)
            )
            found += [alignment for alignment in candidates if alignment][:1]
    return [alignment for alignment in found if alignment.shift == 1] or found


def _align(op: Op, tokens: np.ndarray, targets: np.ndarray, classes: int, shift: int, axis: int) -> Alignment | None:
    batch, length = tokens.shape[1 - axis], tokens.shape[axis]
    if targets.size not in (batch * length, batch * (length - 1)) or length < 4:
        return None
    laid_out = targets.reshape((batch, -1) if axis else (-1, batch))
    later = np.moveaxis(tokens, axis, 0)[shift:]
    wanted = np.moveaxis(laid_out, axis, 0)[: len(later)]
    later = later[: len(wanted)]
    # Padding matches at every shift, so runs of one token don't count.
    counted = (wanted >= 0) & (wanted < classes)
    counted[1:] &= wanted[1:] != wanted[:-1]
    if counted.sum() < 12 or (wanted == later)[counted].mean() < SHIFT_SHARE:
        return None
    return Alignment(op, shift, axis, laid_out)


def _probed_row(output: Value, head: Head | None, influence: Influence) -> tuple:
    if head is None or head.classes is None or not head.row_shape:
        return (output.shape[0] // 2,)
    row = int(np.prod(head.row_shape)) // 2
    if influence.alignments:
        alignment = influence.alignments[0]
        by_sample = np.moveaxis(alignment.targets, alignment.time_axis, 1)
        # A scored position with scored ones after it: a prompt may be read in both directions.
        usable = np.argwhere((by_sample[:, :-2] >= 0) & (by_sample[:, 1:-1] >= 0))
        if len(usable):
            last_sample = usable[usable[:, 0] == usable[-1, 0]]
            sample, influence.position = map(int, last_sample[len(last_sample) // 3])
            place = (sample, influence.position) if alignment.time_axis else (influence.position, sample)
            row = int(np.ravel_multi_index(place, alignment.targets.shape))
    index: list[Any] = list(map(int, np.unravel_index(row % int(np.prod(head.row_shape)), head.row_shape)))
    index.insert(head.axis, slice(None))
    return tuple(index)


def last_spreading_op(run: Pass, confined: Callable[[Value, Touched], bool | None]) -> tuple[Op, Value] | None:
    """The last operation whose result is confined to what it should be while an operand is not, and that operand."""
    touched = run.influence.touched if run.influence else {}
    ops = sorted({value.producer for value in touched if value.producer}, key=lambda op: -op.order)
    found = [
        (op, operand)
        for op in ops
        if any(value in touched and confined(value, touched[value]) for value in op.outputs)
        for operand in op.inputs
        if operand in touched and confined(operand, touched[operand]) is False
    ]
    # A residual connection's operand has spread through the other branch, not through the sum.
    return min(found, key=lambda pair: pair[0].kind in (Kind.ARITHMETIC, Kind.JOIN), default=None)
