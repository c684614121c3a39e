"""Turns the torch functions that run into the neutral op trace."""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from curry_core.handoff.backward import GRAPH_ERRORS
from curry_core.handoff.crash import Crash, OutOfRange
from curry_core.patching import Patches
from curry_core.preflight.facts import Facts, Parameter
from curry_core.source import Location, user_line, user_stack
from curry_core.trace import LAYERS, LOSSES, Kind, Op, Value, origin, upstream
from curry_torch import op_kinds
from curry_torch.arrays import triple
from curry_torch.escapes import Escapes
from curry_torch.modules import ModuleStack
from curry_torch.op_kinds import Function
from curry_torch.ranges import WITH_RANGE, out_of_range

MAX_OPS = 60_000  # between two backward passes
MAX_IDLE_OPS = 20_000  # without touching a weight: beyond that it is data preparation, and isn't followed
KEPT_CALLS = 24
_HOLDS_PREDICTION = LOSSES | {Kind.LOG_SOFTMAX, Kind.LOGSUMEXP}
_SEQUENCES = (list, tuple)
_DIFFERENTIATES = frozenset({"backward", "autograd_grad"})


@dataclass(eq=False)
class Call:
    """One call of a top-level module, with the operations that follow it up to the next."""

    module: torch.nn.Module | None = None
    arguments: tuple[tuple, dict] = ((), {})
    stack: tuple[Location, ...] = ()
    training: bool | None = None
    ops: list[Op] = field(default_factory=list)
    inner: int | None = None  # how many of the operations ran inside the module
    learns: bool = False
    held: dict[Value, torch.Tensor] = field(default_factory=dict)
    tape: dict[Op, tuple] = field(default_factory=dict)


def tensors_in(nest: Any) -> list[torch.Tensor]:
    found = []
    for item in islice(nest.values(), 4096) if isinstance(nest, dict) else nest:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, dict) or (isinstance(item, _SEQUENCES) and item and not isinstance(item[-1], float)):
            found += tensors_in(item)
    return found


class Tracer(TorchFunctionMode):
    def __init__(self, facts: Facts, holds: bool = True) -> None:
        super().__init__()
        self.facts, self.holds, self.taping = facts, holds, holds
        self.calls = [Call()]
        self.modules = ModuleStack()
        self.parameters: dict[int, tuple[torch.Tensor, Parameter]] = {}
        self.muted = False
        self.failure: Crash | None = None
        self.forwards = 0
        self.on_backward: Callable[[Callable[[], Any], torch.Tensor], Any] = lambda run, _: run()
        self.on_write: Callable[[Op, list[torch.Tensor]], None] | None = None  # touching a weight or a gradient
        self.on_result: Callable[[Op, list[torch.Tensor], list[torch.Tensor]], None] | None = None
        self.before_write: Callable[[torch.Tensor], None] | None = None
        self.before_forward: Callable[[], None] = lambda: None
        self._values: dict[int, tuple[weakref.ref, Value]] = {}
        self._escapes = Escapes()
        self._count = self._idle = 0
        self._no_grad_at: Location | None = None
        self._thread = threading.get_ident()

    @contextmanager
    def running(self) -> Iterator["Tracer"]:
        with Patches() as patches, self:
            patches.around(torch.nn.Module, "_call_impl", self._call_module)
            patches.around(torch, "from_numpy", lambda original, array: self.__torch_function__(original, (), (array,)))
            # A weak reference would make the swap refuse.
            patches.around(torch.utils, "swap_tensors", self._swap)
            yield self

    @contextmanager
    def mute(self) -> Iterator[None]:
        """Where it can, the tracer leaves the stack of modes too: even passing a call on costs microseconds."""
        before, self.muted = self.muted, True
        try:
            with _pop_mode_temporarily() if _get_current_function_mode() is self else nullcontext():
                yield
        finally:
            self.muted = before

    @contextmanager
    def aside(self, *areas: Any) -> Iterator[None]:
        """For curry's own measuring: untraced, and unable to fail the script."""
        with self.mute(), self.facts.measuring(*areas), torch.no_grad():
            yield

    def take_calls(self) -> list[Call]:
        calls, self.calls, self._count = self.calls, [Call()], 0
        self._escapes.clear()
        return calls

    def parameter_of(self, tensor: torch.Tensor) -> Parameter:
        if id(tensor) not in self.parameters:
            shape = () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            self.parameters[id(tensor)] = tensor, Parameter("a tensor", shape, in_model=False)
        return self.parameters[id(tensor)][1]

    def value_of(self, tensor: torch.Tensor) -> Value:
        entry = self._values.get(id(tensor))
        value = entry[1] if entry else None
        learns = tensor.requires_grad
        is_leaf_weight = learns and not (value and value.weighted and not value.parameter) and _is_leaf(tensor)
        if is_leaf_weight or isinstance(tensor, torch.nn.Parameter):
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
            and not _is_leaf(tensor)
            and not (value.producer and value.producer.kind is Kind.CUT)
        ):
            value.weighted = value.learns = True  # a custom autograd function attached it after it was computed
        return value

    def bind(self, tensor: torch.Tensor, value: Value) -> Value:
        key, values = id(tensor), self._values
        values[key] = weakref.ref(tensor, lambda _: values.pop(key, None)), value
        return value

    def _swap(self, original: Callable, first: torch.Tensor, second: torch.Tensor) -> None:
        self._values.pop(id(first), None), self._values.pop(id(second), None)
        original(first, second)

    def _call_module(self, original: Callable, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.muted or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        call = None
        if not self.modules.depth:
            with self.aside("trace"):
                if self.modules.has_weights(module):
                    call = Call(module, (args, kwargs) if self.holds else ((), {}), training=module.training)
            if call:
                self._begin_call(call)
        self.modules.push(module)
        try:
            output = original(module, *args, **kwargs)
        except Exception as error:
            if (self.failure is None or self.failure.error is not error) and type(module).__module__.startswith(
                "torch.nn"
            ):
                self._fail(
                    error,
                    Function(type(module).__name__, Kind.RECURRENT, False, False),
                    args + tuple(module.parameters())[:1],
                    {},
                )
                if self.failure and hasattr(module, "input_size"):
                    self.failure.op.attrs["takes"] = (-1, module.input_size)
            raise
        finally:
            self.modules.pop()
        if call:
            call.inner = len(call.ops)
            with self.aside("trace"):
                for tensor in tensors_in([output]):
                    self.value_of(tensor).returned = True
        return output

    def _begin_call(self, call: Call) -> Call:
        self.before_forward()
        self.forwards += 1
        self._idle = 0
        call.stack = user_stack()
        # A long validation keeps only its first batches.
        if len(self.calls) > KEPT_CALLS + 2 and not self.calls[-3].learns:
            self._count -= len(self.calls.pop(-3).ops)
        self.calls.append(call)
        return call

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if self.muted or self._idle > MAX_IDLE_OPS:
            if self.muted or not any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args):
                return func(*args, **kwargs)
            self._idle = 0
        function = op_kinds.describe(func)
        if function.name in _DIFFERENTIATES and (function.name == "backward" or not kwargs.get("create_graph")):
            return self._differentiate(function, func, args, kwargs)
        if self.before_write and (function.in_place or function.name == "set_data" or kwargs.get("max_norm")):
            for tensor in tensors_in(args[1:2] if kwargs.get("max_norm") else args[:1]):
                self.before_write(tensor)
        try:
            if function.kind in WITH_RANGE and args and args[0].is_cuda and (bad := self._bad(function, args, kwargs)):
                raise IndexError(f"{function.name}: {bad}")
            result = func(*args, **kwargs)
        except Exception as error:
            self._fail(error, function, args, kwargs)
            raise
        if (
            function.matters_without_result
            or isinstance(result, torch.Tensor)
            or (isinstance(result, tuple | list) and type(result) is not torch.Size)
        ):
            self.muted = True
            try:
                self._record(function, func, args, kwargs, result)
            except Exception as error:
                self.facts.lose(error, "trace")
            finally:
                self.muted = False
        return result

    def _differentiate(self, function: Function, func: Callable, args: tuple, kwargs: dict) -> Any:
        with self.mute():
            outputs = tensors_in(args[:1] or [kwargs.get("tensors", kwargs.get("outputs"))])
            inputs = tensors_in(args[1:2] or [kwargs.get("inputs")])
            if not outputs or (
                function.name != "backward" and not any(id(t) in self.parameters for t in inputs[:1] if t.ndim)
            ):
                return func(*args, **kwargs)
            calls = self.calls
            try:
                result = self.on_backward(lambda: func(*args, **kwargs), outputs[0])
            except RuntimeError as error:
                recent = [op for call in calls for op in call.ops]
                # Some losses accept a wrong shape, and leave it to their backward pass to notice.
                losses = [
                    op
                    for op in upstream([self.value_of(outputs[0])], lambda op: op.kind not in LAYERS)
                    if op.kind in LOSSES
                ]
                if GRAPH_ERRORS.search(str(error)):
                    op = Op(Kind.OTHER, "backward", (self.value_of(outputs[0]),), user_line())
                    self.failure = Crash(error, op, recent)
                elif losses and re.search("size|shape|dtype|device", str(error)):
                    self.failure = Crash(error, losses[-1], recent)
                raise
            for weight, gradient in zip(inputs, result or ()):
                if gradient is not None and id(weight) in self.parameters:
                    parameter = self.parameter_of(weight)
                    parameter.has_gradient, parameter.nonzero_gradient = (
                        True,
                        parameter.nonzero_gradient or bool(gradient.any()),
                    )
                    self.bind(
                        gradient,
                        Op(Kind.OTHER, "grad", (), None, attrs={"gradient": True}).add_output(triple(gradient), False),
                    )
            return result

    def _bad(self, function: Function, args: tuple, kwargs: dict) -> OutOfRange | None:
        with self.aside():
            return out_of_range(function, args, kwargs)
        return None

    def _fail(self, error: Exception, function: Function, args: tuple, kwargs: dict) -> None:
        with self.aside("trace"):
            op = self._make_op(function, tensors_in(args) + tensors_in(kwargs), args, kwargs)
            if op.inputs and not isinstance(error, torch.OutOfMemoryError):
                earlier = [op for call in self.calls for op in call.ops]
                self.failure = Crash(error, op, earlier, out_of_range=self._bad(function, args, kwargs))

    def _make_op(self, function: Function, operands: list[torch.Tensor], args: tuple, kwargs: dict) -> Op:
        kind = function.kind
        if function.name in ("view_as", "reshape_as", "type_as", "to", "expand_as"):
            operands = operands[:1]
        inputs = tuple(map(self.value_of, operands))
        attrs = op_kinds.attributes(function, args, kwargs) if kind in op_kinds.WITH_ATTRIBUTES else {}
        if (
            kind is Kind.INDEX
            and len(inputs) == 2
            and inputs[0].parameter
            and inputs[1].is_data
            and "int" in inputs[1].triple.dtype
        ):
            kind = Kind.EMBEDDING
        elif kind is Kind.DROPOUT and not op_kinds.argument(args, kwargs, 1, "p"):
            kind = Kind.COPY
        elif function.name in ("cuda", "cpu") or (
            function.name == "to" and any(isinstance(a, str | torch.device) for a in (*args, *kwargs.values()))
        ):
            attrs["moves"] = True
        name, extra = self.modules.top
        return Op(kind, function.name, inputs, user_line(), (), name, attrs | extra if extra else attrs)

    def _record(self, function: Function, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        if function.name == "set_grad_enabled":
            self._no_grad_at = None if args[0] else self._no_grad_at or user_line()
            return
        operands = tensors_in(args) + tensors_in(kwargs) if kwargs else tensors_in(args)
        results = [args[0]] if function.name == "setitem" else tensors_in([result])
        if not (results or function.matters_without_result) or any(map(torch.nn.parameter.is_lazy, operands[:1])):
            return
        op = self._make_op(function, operands, args, kwargs)
        if function.name in op_kinds.ESCAPES:
            return self._keep(self._escapes.leave(op, result))
        self._escapes.link(op, function.name in op_kinds.REWRAPS, args, results)
        if function.name == "grad" or any(v.producer and "gradient" in v.producer.attrs for v in op.inputs):
            op.attrs["gradient"] = True
        writes = function.in_place or function.name.startswith("set_")
        weighted = any(value.weighted for value in op.inputs)
        if writes:
            op.attrs["in_place"] = True
        if self.on_write and op.inputs and (writes or "gradient" in op.attrs):
            self.on_write(op, operands)
        if function.name == "requires_grad" or (writes and op.inputs and op.inputs[0].parameter):
            return
        self._idle = 0 if weighted else self._idle + 1
        if weighted and not torch.is_grad_enabled() and op.kind is not Kind.CUT:
            op.attrs["no_grad"] = self._no_grad_at or op.at
        if (
            op.kind in LAYERS
            and weighted
            and not self.modules.depth
            and any(value.is_data for value in op.inputs[:2])
            and self._is_new_forward()
        ):
            self._begin_call(Call())
        for tensor in results[:256]:
            if not (isinstance(tensor, torch.nn.Parameter) and any(tensor is operand for operand in operands)):
                learns = op.kind is not Kind.CUT and tensor.requires_grad and not _is_leaf(tensor)
                self.bind(tensor, op.add_output(triple(tensor), learns))
        if (
            op.kind in (Kind.ATTENTION, Kind.RECURRENT)
            and (active := op_kinds.built_in_dropout(function, args, kwargs)) is not None
        ):
            op.attrs["dropout"] = active
        self._keep(op)
        if self.on_result:
            self.on_result(op, operands, results)
        if self.holds and self._count < MAX_OPS and (weighted or op.kind in (Kind.ONE_HOT, Kind.RESHAPE)):
            self._hold(op, operands, (func, args, kwargs, bool(results and args) and results[0] is args[0]))

    def _is_new_forward(self) -> bool:
        """Without modules, a forward pass begins where data meets weights after the last one was scored or read."""
        call = self.calls[-1]
        if len(self.calls) == 1:
            return True
        return call.module is None and any(
            op.kind in LOSSES or (op.kind is Kind.REDUCE and not op.outputs[0].shape) for op in call.ops[-200:]
        )

    def _keep(self, op: Op | None) -> None:
        if op and self._count < MAX_OPS:
            call = self.calls[-1]
            call.ops.append(op)
            call.learns = call.learns or any(value.learns for value in op.outputs)
            self._count += 1
        elif op and not self.holds:
            self.take_calls()

    def _hold(self, op: Op, operands: list[torch.Tensor], invocation: tuple) -> None:
        call = self.calls[-1]
        for index, (value, tensor) in enumerate(zip(op.inputs, operands)):
            wanted = (op.outputs and op.outputs[0].weighted) or not value.is_float
            if (not value.weighted and wanted) or (index == 0 and self.taping and op.kind in _HOLDS_PREDICTION):
                call.held[value] = tensor.detach()
        if self.taping:
            func, args, kwargs, mutates = invocation
            slots = {id(tensor): value for tensor, value in zip(operands, op.inputs)}
            autocast = [(d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
            call.tape[op] = func, _blank(args, slots), _blank(kwargs, slots), mutates, autocast


def _is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view made under no_grad, whose base has been written since
        return False


def _blank(nest: Any, slots: dict[int, Value]) -> Any:
    """The arguments with each tensor replaced by its value, so that the tape keeps no activation alive."""
    if isinstance(nest, torch.Tensor):
        return slots.get(id(nest)) or Value(triple(nest))
    if type(nest) in (list, tuple):
        return type(nest)([_blank(item, slots) for item in nest])
    return {key: _blank(item, slots) for key, item in nest.items()} if type(nest) is dict else nest


def weight_behind(value: Value) -> Parameter | None:
    """The parameter that a value is an alias of, as `p.data` and `p[0]` are."""
    return origin(value, frozenset({Kind.CUT, Kind.INDEX, Kind.RESHAPE})).parameter
