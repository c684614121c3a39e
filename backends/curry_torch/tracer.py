"""Turns the torch functions that run into the neutral op trace."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from curry_core.handoff.backward import GRAPH_ERRORS
from curry_core.handoff.crash import Crash, OutOfRange
from curry_core.patching import Patches
from curry_core.preflight.facts import Facts
from curry_core.source import Location, user_line, user_stack
from curry_core.trace import LAYERS, LOSSES, Kind, Op, upstream
from curry_torch import op_kinds
from curry_torch.arrays import tensors_in, triple
from curry_torch.calls import Call
from curry_torch.escapes import Escapes
from curry_torch.modules import ModuleStack
from curry_torch.op_kinds import Function
from curry_torch.ranges import WITH_RANGE, out_of_range
from curry_torch.values import Values, is_leaf

MAX_OPS = 60_000  # between two backward passes
MAX_IDLE_OPS = 20_000  # without touching a weight: beyond that it is data preparation, and isn't followed
KEPT_CALLS = 24
_WITH_DROPOUT = frozenset({Kind.ATTENTION, Kind.RECURRENT})
_LABELLING = frozenset({Kind.ONE_HOT, Kind.RESHAPE})
_DIFFERENTIATES = frozenset({"backward", "autograd_grad"})


class Tracer(Values, TorchFunctionMode):
    def __init__(self, facts: Facts, holds: bool = True) -> None:
        super().__init__()
        self.facts, self.holds, self.taping = facts, holds, holds
        self.calls = [Call()]
        self.modules = ModuleStack()
        self.muted = False
        self.failure: Crash | None = None
        self.forwards = 0
        self.on_backward: Callable[[Callable[[], Any], torch.Tensor], Any] = lambda run, _: run()
        self.on_write: Callable[[Op, list[torch.Tensor]], None] | None = None  # touching a weight or a gradient
        self.on_result: Callable[[Op, list[torch.Tensor], list[torch.Tensor]], None] | None = None
        self.before_write: Callable[[torch.Tensor], None] | None = None
        self.before_forward: Callable[[], None] = lambda: None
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
            patches.around(torch.utils, "swap_tensors", self.swap)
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
                    Function(type(module).__name__, Kind.RECURRENT),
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
            on_gpu = function.kind in WITH_RANGE and args and getattr(args[0], "is_cuda", False)
            if on_gpu and (bad := self._bad(function, args, kwargs)):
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
                result = func(*args, **kwargs)
                for gradient in tensors_in([result]) if outputs else ():
                    op = Op(Kind.CUT, "autograd.grad", (self.value_of(outputs[0]),), user_line())
                    self.bind(gradient, op.add_output(triple(gradient), False)).weighted = False
                return result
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
        if function.name in op_kinds.MASK_SHOWS:
            attrs["shows"] = op_kinds.MASK_SHOWS[function.name]
        name, extra = self.modules.top
        return Op(kind, function.name, inputs, user_line(), (), name, attrs | extra if extra else attrs)

    def _record(self, function: Function, func: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        if function.name == "set_grad_enabled":
            self._no_grad_at = None if args[0] else self._no_grad_at or user_line()
            return
        operands = tensors_in((*args, *kwargs.values()))
        results = [args[0]] if function.name == "setitem" else tensors_in((result,))
        if not (results or function.matters_without_result) or (operands and is_lazy(operands[0])):
            return
        op = self._make_op(function, operands, args, kwargs)
        if function.name in op_kinds.ESCAPES:
            return self._keep(self._escapes.leave(op, result))
        self._escapes.link(op, function.name in op_kinds.REWRAPS, args, results)
        kind, attrs, weighted = op.kind, op.attrs, False
        for value in op.inputs:
            weighted |= value.weighted
            if value.producer and "gradient" in value.producer.attrs:
                attrs["gradient"] = True
        if function.name == "grad":
            attrs["gradient"] = True
        if function.writes:
            attrs["in_place"] = True
        if self.on_write and op.inputs and (function.writes or "gradient" in attrs):
            self.on_write(op, operands)
        if function.name == "requires_grad" or (function.writes and op.inputs and op.inputs[0].parameter):
            return
        self._idle = 0 if weighted else self._idle + 1
        if weighted and not torch.is_grad_enabled() and kind is not Kind.CUT:
            attrs["no_grad"] = self._no_grad_at or op.at
        if not self.modules.depth and kind in LAYERS and weighted and self._is_new_forward(op):
            self._begin_call(Call())
        for tensor in results[:256]:
            if not (isinstance(tensor, torch.nn.Parameter) and any(tensor is operand for operand in operands)):
                learns = kind is not Kind.CUT and tensor.requires_grad and not is_leaf(tensor)
                self.bind(tensor, op.add_output(triple(tensor), learns))
        if kind in _WITH_DROPOUT and (active := op_kinds.built_in_dropout(function, args, kwargs)) is not None:
            attrs["dropout"] = active
        self._keep(op)
        if self.on_result:
            self.on_result(op, operands, results)
        if self.holds and self._count < MAX_OPS and (weighted or kind in _LABELLING):
            mutates = bool(results and args) and results[0] is args[0]
            self.calls[-1].hold(op, operands, (func, args, kwargs, mutates) if self.taping else None)

    def _is_new_forward(self, layer: Op) -> bool:
        """Without modules, a forward pass begins where data meets weights after the last one was scored or read."""
        call = self.calls[-1]
        if not any(value.is_data for value in layer.inputs[:2]):
            return False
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
