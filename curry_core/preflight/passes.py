"""One run of the model, and the parts of its trace that rules ask about: inputs, predictions and targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from curry_core.preflight.samples import MAX_ELEMENTS, rows_that_fit, summarise
from curry_core.source import Location
from curry_core.syntax import search, statement_text, words, words_in
from curry_core.trace import LAYERS, LAYOUT, LOSSES, NORMS, Kind, Op, Value, lineage, origin, upstream

if TYPE_CHECKING:
    from curry_core.preflight.influence import Influence

IMAGES = 4
HELD_OUT_WORDS = frozenset(
    {"val", "vali", "valid", "validation", "validate", "test", "dev", "held", "heldout", "holdout"}
)
INDEX_WORDS = frozenset({"idx", "index", "indices", "mask"})
TRAINING_WORDS = frozenset({"train", "training", "tr", "trn"})
SCORING_WORDS = HELD_OUT_WORDS | {"eval", "evaluate", "evaluation", "accuracy"}
OVER_CLASSES = frozenset({Kind.CROSS_ENTROPY, Kind.NLL, Kind.LOG_SOFTMAX, Kind.LOGSUMEXP, Kind.SOFTMAX})


@dataclass(eq=False)
class Head:
    """Where a prediction meets its target, in a library's loss or in one written by hand."""

    op: Op
    prediction: Value
    target: Value | None
    scores: np.ndarray | None = None  # some rows of the prediction, classes last
    labels: np.ndarray | None = None  # the targets of those rows

    @property
    def axis(self) -> int:
        return self.op.attrs.get("axis", -1) % max(1, len(self.prediction.shape))

    @property
    def classes(self) -> int | None:
        return self.prediction.shape[self.axis] if self.op.kind in OVER_CLASSES and self.prediction.shape else None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.prediction.shape[: self.axis] + self.prediction.shape[self.axis + 1 :]

    @property
    def target_values(self) -> np.ndarray | None:
        return self.target.sample.values if self.target and self.target.sample else None


@dataclass(eq=False)
class Pass:
    ops: list[Op]  # all that ran, whether or not the loss needs it
    loss: Value | None = None  # None in evaluation
    loss_at: Location | None = None  # where it was differentiated
    loss_value: float | None = None
    stack: tuple[Location, ...] = ()  # of the model's call
    step: int = 0
    training: bool | None = None  # the model's mode, where it has one
    mode_set_at: Location | None = None
    fresh_input: bool = False  # the input was fetched anew for this pass
    influence: Influence | None = None
    images: np.ndarray | None = None  # the first few, where the input is a batch of colour images
    visible_keys: list[tuple[Op, Value, np.ndarray]] = field(default_factory=list)  # by a mask: (batch, time)
    lookups: list[tuple[Op, int, int]] = field(default_factory=list)  # unchecked: largest index, rows there are

    @property
    def at(self) -> Location | None:
        return self.stack[0] if self.stack else self.loss_at

    @property
    def in_users_loop(self) -> bool:
        """False where a library runs the loop, and with it sets the modes and steps the schedulers."""
        return "backward" in statement_text(self.loss_at)

    def blame(self, at: Location | None, pattern: str) -> Location | None:
        """A library's loop leaves only the line that started it. A line that matches the pattern says more."""
        return next(search(pattern), at) if at == self.loss_at and not self.in_users_loop and self.training else at

    @property
    def reads_its_targets(self) -> bool:
        """Whether it predicts the next token, and was shown to depend on it."""
        return bool(self.influence and self.influence.sees_future and self.influence.alignments[0].shift == 1)

    @cached_property
    def needed(self) -> list[Op]:
        """The operations that the loss was computed from."""
        if self.loss is None:
            return self.ops
        own = set(self.ops)
        return upstream([self.loss], follow=lambda value: value.learns or value.producer in own)

    @cached_property
    def live(self) -> list[Op]:
        """The operations that the loss's gradient flows through."""
        return upstream([self.loss] if self.loss else [], follow=lambda value: value.learns)

    @cached_property
    def tail(self) -> list[Op]:
        """The operations between the model's last layers and the loss."""
        if self.loss is None:
            last = max((op.order for op in self.ops if op.kind in LAYERS), default=0)
            return [op for op in self.ops if op.order > last]
        ops = upstream([self.loss], through=lambda op: op.kind not in LAYERS, follow=lambda value: value.learns)
        return [op for op in ops if op.kind not in LAYERS]

    @cached_property
    def entries(self) -> list[tuple[Op, Value]]:
        """Where data first meets weights, the model's main input first."""
        found: dict[Value, Op] = {}
        for op in self.needed:
            if (op.kind in LAYERS or op.kind in NORMS) and any(value.weighted for value in op.inputs):
                operands = op.inputs[:2] if op.kind in (Kind.MATMUL, Kind.EMBEDDING) else op.inputs[:1]
                found |= {value: op for value in operands if value.is_data and value.size and value not in found}
        pairs = [(op, value) for value, op in found.items()][:16]
        batch = pairs[0][1].shape[:1] if pairs else ()
        return sorted(pairs, key=lambda pair: (pair[1].shape[:1] != batch, -pair[1].size))

    @property
    def input(self) -> Value | None:
        return self.entries[0][1] if self.entries else None

    @property
    def rows(self) -> tuple[bytes, ...]:
        return self.input.sample.digests if self.input and self.input.sample else ()

    @cached_property
    def hand_written_labels(self) -> Value | None:
        """The data that picks entries out of a prediction, by indexing or as a one-hot factor."""
        return next(filter(None, map(_hand_written_labels, self.tail)), None)

    @cached_property
    def heads(self) -> list[Head]:
        found = [Head(op, op.inputs[0], _second(op)) for op in self.tail if op.kind in LOSSES and op.inputs]
        for head in found:
            if head.op.kind is Kind.REGRESSION and head.target and head.target.learns and not head.prediction.learns:
                head.prediction, head.target = head.target, head.prediction
        if found:
            return found
        labels = self.hand_written_labels
        for kinds in ({Kind.LOG_SOFTMAX, Kind.LOGSUMEXP}, {Kind.SOFTMAX}):
            if labels and (found := [Head(op, op.inputs[0], labels) for op in self.tail if op.kind in kinds]):
                return found[-1:]
        for op in reversed(self.tail):
            if op.name == "sub" and len(op.inputs) == 2:
                prediction, target = sorted(op.inputs, key=lambda value: not value.weighted)
                if prediction.weighted and target.is_data and target.shape[:1] == prediction.shape[:1] != ():
                    return [Head(op, prediction, target)]
        return []

    @property
    def has_known_loss(self) -> bool:
        telling = OVER_CLASSES | {Kind.SIGMOID, Kind.LOG_SIGMOID}
        return bool(self.heads or self.hand_written_labels) or any(op.kind in telling for op in self.tail)

    @cached_property
    def is_validation(self) -> bool:
        """Whether this pass scores the model, as opposed to sampling from it or making targets with it."""
        scored = any(head.target and head.target.is_data for head in self.heads) or any(
            op.kind is Kind.COMPARE and len(op.inputs) == 2 and sum(v.is_data and bool(v.shape) for v in op.inputs) == 1
            for op in self.tail
            if any(value.weighted for value in op.inputs)
        )
        return scored or bool(words(self.stack) & SCORING_WORDS)

    @cached_property
    def discount_factors(self) -> list[tuple[Op, Value]]:
        """Data that multiplies a model's value on a line that discounts it."""
        products = [op for op in self.needed if op.name == "mul" and any(value.weighted for value in op.inputs)]
        return [
            (op, value)
            for op in products
            for value in op.inputs
            if value.is_data and value.shape and value.size == value.shape[0] == op.outputs[0].size
            if op.at and words_in(op.at.text) & {"gamma", "discount"}
        ]

    @cached_property
    def attention_masks(self) -> list[tuple[Op, Value]]:
        """The first masks that the batch's data gives to attention layers, or to the scores of a softmax."""
        scores = {op.maker_of_input for op in self.needed if op.kind is Kind.SOFTMAX}
        return [
            (op, value)
            for op in self.needed
            if "shows" in op.attrs and (op.kind is Kind.ATTENTION or op in scores)
            for value in op.inputs
            if value.is_data and len(value.shape) > 1 and value.size <= MAX_ELEMENTS
        ][:2]

    def data_values(self) -> list[Value]:
        values = [value for _, value in self.entries] + [head.target for head in self.heads if head.target]
        values += [value for _, value in self.discount_factors]
        return list(dict.fromkeys(value for value in values if not value.weighted))

    def take_samples(self, read: Callable[[Value], Any], to_numpy: Callable[[Any], np.ndarray], scores: bool) -> None:
        """Summarise inputs and targets, and on request the predictions. `read` gives a value's array, or None."""
        for value in self.data_values():
            if value.sample is None and (array := read(value)) is not None:
                rows = rows_that_fit(value.shape)
                whole = not value.shape or value.shape[0] <= rows
                value.sample = summarise(to_numpy(array if whole else array[:rows]), whole)
        if scores and self.input and _is_colour_batch(self.input) and (array := read(self.input)) is not None:
            self.images = to_numpy(array[:IMAGES]).astype(np.float32)
        for op, value in self.attention_masks if scores else ():
            if (array := read(value)) is not None:
                last = to_numpy(array).reshape(value.shape[0], -1, value.shape[-1])[:, -1]
                self.visible_keys.append((op, value, last > -1e3 if value.is_float else last == op.attrs["shows"]))
        for head in self.heads if scores else ():
            if head.prediction.size and (array := read(head.prediction)) is not None:
                _take_scores(head, array, to_numpy)


def _is_colour_batch(value: Value) -> bool:
    sizes = value.shape[1:]
    return len(sizes) == 3 and any(sizes[axis] in (3, 4) for axis in (0, 2)) and sorted(sizes)[1] >= 8


def _second(op: Op) -> Value | None:
    """A loss's target: the labels themselves, where they were one-hot encoded on the way."""
    made = origin(op.inputs[1], frozenset({Kind.COPY})).producer if len(op.inputs) > 1 else None
    if made and made.kind is Kind.ONE_HOT and op.kind is Kind.CROSS_ENTROPY and made.inputs:
        return made.inputs[0]
    return op.inputs[1] if len(op.inputs) > 1 else None


def _hand_written_labels(op: Op) -> Value | None:
    if op.kind is Kind.INDEX:
        labels = [value for value in op.inputs[1:] if value.is_data and "int" in value.triple.dtype]
        picks_rows = len(op.outputs[0].shape) > 1 and op.outputs[0].shape[1:] == op.inputs[0].shape[1:]
        return origin(labels[0], frozenset({Kind.RESHAPE})) if labels and not picks_rows else None
    if op.name == "mul":
        for value in op.inputs:
            made = origin(value).producer
            if value.is_data and made and made.kind is Kind.ONE_HOT:
                return made.inputs[0]
        if len(op.inputs) == 2 and op.inputs[0].shape == op.inputs[1].shape and len(op.inputs[0].shape) > 1:
            return next((value for value in op.inputs if value.is_data), None)
    return None


def _take_scores(head: Head, array: Any, to_numpy: Callable[[Any], np.ndarray]) -> None:
    width, targets = head.classes, head.target_values
    if width is None:
        head.scores = to_numpy(array.reshape(-1)[:4096]).astype(np.float64)
        if targets is not None and targets.size == head.prediction.size:
            head.labels = targets.ravel()[:4096]
        return
    count = head.prediction.size // width
    rows = np.arange(count)
    if targets is not None and targets.size == count and targets.dtype == np.int64:
        targets = targets.ravel()
        rows = rows[(targets >= 0) & (targets < width)]
    elif targets is not None and targets.shape == head.prediction.shape:
        targets = np.moveaxis(targets, head.axis, -1).reshape(count, width)
    else:
        targets = None
    rows = rows[:: max(1, len(rows) // min(512, max(16, MAX_ELEMENTS // 2 // width)))]
    if len(rows):
        after = int(np.prod(head.prediction.shape[head.axis + 1 :]))
        picked = array.reshape(-1, width, after)[rows // after, :, rows % after]
        head.scores = to_numpy(picked).astype(np.float64)
        head.labels = None if targets is None else targets[rows]


def active_dropout(ops: list[Op]) -> list[Op]:
    """The operations that drop units: dropout layers and functions, and random masks multiplied in by hand."""
    # A flag that is an array picks between the dropped and the whole at run time, so the trace can't tell.
    switched = [
        op
        for op in ops
        if op.name in ("where", "cond") and any(value.is_data and not value.shape for value in op.inputs)
    ]
    optional = {made for op in switched for made in upstream(op.inputs, lambda made: made.kind not in LAYERS)}
    return [op for op in ops if op not in optional and (op.drops or _masks_at_random(op))]


def _masks_at_random(op: Op) -> bool:
    if op.name not in ("mul", "where", "masked_fill") or not any(v.weighted and not v.parameter for v in op.inputs):
        return False
    for operand in op.inputs:
        *_, mask = lineage(operand, (LAYOUT - {Kind.INDEX}) | {Kind.ARITHMETIC})
        made = mask.producer
        # A mask that was drawn well before this operation is data, such as a dataset's labels.
        if made is None or op.order - made.order > 8 or len(operand.shape) < 2:
            continue
        noise = made.kind is Kind.COMPARE and any(v.producer and v.producer.kind is Kind.RANDOM for v in made.inputs)
        if (noise or made.kind is Kind.BERNOULLI) and operand.shape[-1] in (1, op.outputs[0].shape[-1]):
            return not any(v.learns or (v.is_float and v.is_data and not v.shape) for v in made.inputs)
    return False
