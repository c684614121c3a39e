"""The neutral op trace: one graph of operations, whichever framework ran them. It holds no tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

from curry_core.handoff.triple import Triple
from curry_core.source import Location

if TYPE_CHECKING:
    from curry_core.preflight.facts import Loader, Parameter
    from curry_core.preflight.samples import Sample


class Kind(StrEnum):
    MATMUL = auto()
    CONVOLUTION = auto()
    EMBEDDING = auto()
    RECURRENT = auto()
    ATTENTION = auto()
    NORM = auto()
    BATCH_NORM = auto()  # attrs: active
    DROPOUT = auto()  # attrs: active

    CROSS_ENTROPY = auto()  # attrs: axis, of the classes. A loss's operands are (prediction, target).
    NLL = auto()
    KL = auto()  # any other loss over log-probabilities
    BCE = auto()
    BCE_LOGITS = auto()
    REGRESSION = auto()

    SOFTMAX = auto()  # attrs: axis
    LOG_SOFTMAX = auto()
    LOGSUMEXP = auto()
    SIGMOID = auto()
    LOG_SIGMOID = auto()
    TANH = auto()
    RELU = auto()
    SMOOTH_RELU = auto()
    LOG = auto()

    RESHAPE = auto()
    TRANSPOSE = auto()
    COPY = auto()  # casts and moves too
    INDEX = auto()
    JOIN = auto()
    ARITHMETIC = auto()  # name: add, sub, mul, div or where
    COMPARE = auto()
    REDUCE = auto()
    ONE_HOT = auto()

    CUT = auto()  # passes a value on, but no gradient back
    ROUTE = auto()  # top-k and its like: the data chooses what runs
    CONSTANT = auto()
    RANDOM = auto()
    BERNOULLI = auto()
    PERMUTATION = auto()
    OTHER = auto()


LAYERS = frozenset({Kind.MATMUL, Kind.CONVOLUTION, Kind.EMBEDDING, Kind.RECURRENT, Kind.ATTENTION})
NORMS = frozenset({Kind.NORM, Kind.BATCH_NORM})
LOSSES = frozenset({Kind.CROSS_ENTROPY, Kind.NLL, Kind.KL, Kind.BCE, Kind.BCE_LOGITS, Kind.REGRESSION})
LAYOUT = frozenset({Kind.RESHAPE, Kind.TRANSPOSE, Kind.COPY, Kind.INDEX})

clock = itertools.count()


@dataclass(eq=False, slots=True)
class Value:
    triple: Triple
    producer: Op | None = field(default=None, repr=False)
    parameter: Parameter | None = None
    weighted: bool = False  # computed from weights, trainable or not
    learns: bool = False  # a gradient can flow from here to a trainable weight
    constant: bool = False  # made from no data, as a range or a causal mask is
    returned: bool = False  # handed out by the model
    loader: Loader | None = None
    sample: Sample | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.triple.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.triple.dtype

    @property
    def is_data(self) -> bool:
        return not (self.weighted or self.constant)


@dataclass(eq=False, slots=True)
class Op:
    kind: Kind
    name: str
    inputs: tuple[Value, ...]
    at: Location | None
    outputs: tuple[Value, ...] = ()
    module: str = ""
    attrs: dict[str, Any] = field(default_factory=dict)
    order: int = field(default_factory=clock.__next__)

    @property
    def blame(self) -> Location | None:
        """The line to change: for a layer that a container runs, the line that made the layer."""
        return self.attrs.get("made_at") or self.at

    @property
    def drops(self) -> bool | None:
        """Whether its dropout is on; attention and recurrent layers have theirs built in. None without any."""
        return self.attrs.get("active" if self.kind is Kind.DROPOUT else "dropout")

    @property
    def cuts(self) -> bool:
        return any(value.learns for value in self.inputs) and not any(value.learns for value in self.outputs)

    @property
    def maker_of_input(self) -> Op | None:
        """What computed the first operand, changes of layout and dropout aside."""
        return origin(self.inputs[0], LAYOUT | {Kind.DROPOUT}).producer if self.inputs else None

    def add_output(self, triple: Triple, learns: bool) -> Value:
        weighted, constant = False, self.kind not in (Kind.RANDOM, Kind.BERNOULLI, Kind.PERMUTATION)
        loader = None
        for operand in self.inputs if self.kind is not Kind.CONSTANT else ():
            weighted |= operand.weighted
            constant &= operand.constant
            loader = loader or operand.loader
        constant &= bool(self.inputs) or self.kind is Kind.CONSTANT
        value = Value(triple, self, None, weighted or learns, learns, constant and not learns, False, loader)
        self.outputs += (value,)
        return value


def upstream(
    values: Iterable[Value], through: Callable[[Op], bool] | None = None, follow: Callable[[Value], bool] | None = None
) -> list[Op]:
    """The operations that some values came from, in the order they ran.

    An operation that `through` refuses is included, but not its ancestors. `follow` picks the values to trace.
    """
    seen: set[Op] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        op = value.producer
        if op is None or op in seen or (follow and not follow(value)):
            continue
        seen.add(op)
        if through is None or through(op):
            stack.extend(op.inputs)
    return sorted(seen, key=lambda op: op.order)


def lineage(value: Value, kinds: frozenset[Kind] = LAYOUT) -> Iterator[Value]:
    """A value, then what it was before each operation of the given kinds."""
    yield value
    while (op := value.producer) and op.kind in kinds and op.inputs:
        value = op.inputs[0]
        yield value


def origin(value: Value, kinds: frozenset[Kind] = LAYOUT) -> Value:
    *_, first = lineage(value, kinds)
    return first


def consumers(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    users: dict[Value, list[Op]] = {}
    for op in ops:
        for operand in op.inputs:
            users.setdefault(operand, []).append(op)
    return users


def parameters_of(ops: Iterable[Op]) -> list[Parameter]:
    return list(dict.fromkeys(value.parameter for op in ops for value in op.inputs if value.parameter))
