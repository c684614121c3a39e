"""Which value of the trace each live tensor stands for."""

import weakref
from collections.abc import Callable

import torch

from curry_core.preflight.facts import Parameter
from curry_core.trace import Kind, Value, origin
from curry_torch.arrays import triple


class _Reference(weakref.ref):
    __slots__ = ("key", "value")
    key: int
    value: Value


class Values:
    def __init__(self) -> None:
        self.parameters: dict[int, tuple[torch.Tensor, Parameter]] = {}
        self._values: dict[int, _Reference] = {}
        self._forget = lambda reference, values=self._values: values.pop(reference.key, None)

    def parameter_of(self, tensor: torch.Tensor) -> Parameter:
        if id(tensor) not in self.parameters:
            shape = () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            self.parameters[id(tensor)] = tensor, Parameter("a tensor", shape, in_model=False)
        return self.parameters[id(tensor)][1]

    def value_of(self, tensor: torch.Tensor) -> Value:
        entry = self._values.get(id(tensor))
        value = None if entry is None else entry.value
        learns = tensor.requires_grad
        if value and value.learns == learns and (value.triple is triple(tensor) if value.parameter else learns):
            return value
        is_bare_weight = learns and not (value and value.weighted and not value.parameter) and is_leaf(tensor)
        if is_bare_weight or isinstance(tensor, torch.nn.Parameter):
            facts = triple(tensor)
            if value is None or not value.parameter or value.learns != learns or value.triple != facts:
                parameter = self.parameter_of(tensor)
                if value and value.producer and not isinstance(tensor, torch.nn.Parameter):
                    parameter.created_at = value.producer.at
                value = self.bind(tensor, Value(facts, None, parameter, True, learns))
        elif value is None:
            value = self.bind(tensor, Value(triple(tensor), None, None, learns, learns))
        elif (
            learns
            and not value.learns
            and not is_leaf(tensor)
            and not (value.producer and value.producer.kind is Kind.CUT)
        ):
            value.weighted = value.learns = True  # a custom autograd function attached it after it was computed
        return value

    def bind(self, tensor: torch.Tensor, value: Value) -> Value:
        reference = self._values[id(tensor)] = _Reference(tensor, self._forget)
        reference.key, reference.value = id(tensor), value
        return value

    def swap(self, original: Callable, first: torch.Tensor, second: torch.Tensor) -> None:
        self._values.pop(id(first), None), self._values.pop(id(second), None)
        original(first, second)


def is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view made under no_grad, whose base has been written since
        return False


def weight_behind(value: Value) -> Parameter | None:
    """The parameter that a value is an alias of, as `p.data` and `p[0]` are."""
    return origin(value, frozenset({Kind.CUT, Kind.INDEX, Kind.RESHAPE})).parameter
