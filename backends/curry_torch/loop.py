"""The training loop as events: backward passes, clearing, clipping and steps, by an optimizer or by hand."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from curry_core.patching import Patches, when_imported
from curry_core.preflight.facts import Event, Optimizer, Parameter, State
from curry_core.script.observation import Observation
from curry_core.source import Location, user_line
from curry_core.trace import LAYOUT, Kind, Op, origin
from curry_torch.probes import held_by, is_nonzero
from curry_torch.tracer import Tracer
from curry_torch.values import weight_behind
from curry_torch.weights import fingerprint

_ALIAS = frozenset({Kind.CUT, Kind.RESHAPE})


class LoopWatch:
    def __init__(self, observation: Observation, tracer: Tracer) -> None:
        self.observation, self.tracer, self.facts = observation, tracer, observation.facts
        self.events: list[Event] = []
        self.optimizers: dict[int, tuple[Any, Optimizer]] = {}
        self.before_step: list[Callable[[Any], None]] = []
        self._by_hand = frozenset({Optimizer(None)})  # stands for the update rule of weights that no optimizer holds
        self._applied: set[Parameter] = set()  # whose gradient has been applied, and not cleared since
        self._carried: set[Parameter] = set()  # and then added to
        self._zeroed: set[Parameter] = set()
        self._watched: list[tuple[torch.Tensor, Any, str]] = []
        self._stepping: list[tuple[ExitStack, int, bool]] = []
        self._scaled = self._stepped_by_hand = self._perturbed = False

    def install(self, patches: Patches) -> None:
        patches.after(torch.optim.Optimizer, "__init__", lambda optimizer, *_, **__: self._facts_of(optimizer))
        patches.around(
            torch.optim.Optimizer,
            "zero_grad",
            lambda call, owner, *a, **k: self._zero(held_by(owner), call, owner, *a, **k),
        )
        patches.around(
            torch.nn.Module,
            "zero_grad",
            lambda call, owner, *a, **k: self._zero(owner.parameters(), call, owner, *a, **k),
        )
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in ("clip_grad_norm_", "clip_grad_value_"):
                patches.around(owner, name, self._clip)
        patches.around(torch.nn.utils, "clip_grads_with_norm_", self._clip)
        when_imported(
            "accelerate", lambda m: patches.around(m.Accelerator, "clip_grad_norm_", self._clip_by_accelerate)
        )
        patches.after(torch.amp.GradScaler, "scale", lambda scaler, *_, **__: self._set_scaled(scaler.is_enabled()))
        patches.after(torch.amp.GradScaler, "unscale_", lambda *_, **__: self._set_scaled(False))
        optimizers.register_optimizer_step_pre_hook(self._enter_step)
        optimizers.register_optimizer_step_post_hook(self._leave_step)
        self.tracer.on_write, self.tracer.before_forward = self._on_write, self._before_forward

    def _set_scaled(self, scaled: bool) -> None:
        self._scaled = scaled

    def _facts_of(self, optimizer: Any) -> Optimizer:
        if id(optimizer) not in self.optimizers:
            self.optimizers[id(optimizer)] = optimizer, Optimizer(user_line())
        return self.optimizers[id(optimizer)][1]

    def refresh_holders(self) -> None:
        for optimizer, facts in self.optimizers.values():
            for tensor in held_by(optimizer):
                if facts not in (parameter := self.tracer.parameter_of(tensor)).optimizers:
                    parameter.optimizers.append(facts)

    def collect(self) -> None:
        self.refresh_holders()
        states: dict[tuple, State] = {}
        for optimizer, facts in self.optimizers.values():
            self.facts.optimizers.append(facts)
            self.facts.maximises |= any(group.get("maximize") for group in optimizer.param_groups)
            if any(optimizer.state.values()):
                key = (facts.at, *map(id, held_by(optimizer)))
                state = states.setdefault(key, State("optimizer object", facts.at))
                state.given += [str(step).encode() for step in range(min(facts.steps, 3))]
        self.facts.states += states.values()

    def _add(self, kind: Any, parameters: Iterable[Parameter], at: Location | None = None, **details: Any) -> None:
        holders = frozenset(o for parameter in parameters for o in parameter.optimizers or self._by_hand)
        self.events.append(Event(kind, at or user_line(), holders, in_closure=bool(self._stepping), **details))

    def _known(self, tensors: Iterable[torch.Tensor]) -> list[Parameter]:
        return [self.tracer.parameter_of(tensor) for tensor in tensors]

    def around_backward(self, run: Callable[[], Any]) -> Any:
        self.facts.events = self.events
        pairs = [(t, p) for t, p in self.tracer.parameters.values() if t.requires_grad and t.is_leaf]
        before: dict[Parameter, tuple] = {}
        with self.tracer.aside("loop"):
            self.refresh_holders()
            cleared = {p for t, p in pairs if p in self._applied and (t.grad is None or not is_nonzero(t.grad))}
            self._applied -= cleared
            self._carried -= cleared
            before = {p: (id(t.grad), t.grad._version) for t, p in pairs if t.grad is not None}
        result = run()
        with self.tracer.aside("loop"):
            reached = [
                (t, p) for t, p in pairs if t.grad is not None and before.get(p) != (id(t.grad), t.grad._version)
            ]
            for tensor, parameter in reached:
                parameter.has_gradient = True
                parameter.nonzero_gradient = parameter.nonzero_gradient or is_nonzero(tensor.grad)
            self._carried |= self._applied.intersection(p for _, p in reached)
            self._zeroed.clear()
            self._stepped_by_hand = self._perturbed = False
            self._add("backward", (p for _, p in reached), scaled=self._scaled)
        return result

    def _zero(self, tensors: Iterable[torch.Tensor], original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if not self._perturbed and not self.tracer.muted:
            with self.tracer.aside("loop"):
                self.refresh_holders()
                self._add("zero", self._known(tensors))
        with self.tracer.mute():
            return original(*args, **kwargs)

    def _clip(self, original: Callable, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [parameters] if torch.is_tensor(parameters) else list(parameters)
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", 0))
        with self.tracer.aside("loop"):
            if limit < 1e6:  # a huge limit only measures the norm
                self.refresh_holders()
                self._add("clip", self._known(tensors), empty=all(t.grad is None for t in tensors), scaled=self._scaled)
        with self.tracer.mute():
            return original(tensors, *args, **kwargs)

    def _clip_by_accelerate(
        self, original: Callable, accelerator: Any, /, parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """With no gradients to clip, it never gets as far as torch's function."""
        tensors = [parameters] if torch.is_tensor(parameters) else list(parameters)
        with self.tracer.aside("loop"):
            if all(tensor.grad is None for tensor in tensors):
                self._add("clip", self._known(tensors), empty=True)
        return original(accelerator, tensors, *args, **kwargs)

    def _step_event(self, tensors: list[torch.Tensor], at: Location | None = None) -> None:
        live = self._known(t for t in tensors if t.grad is not None)
        stale = bool(live) and len(self._carried.intersection(live)) > len(live) / 2
        empty = not any(t.grad is not None and is_nonzero(t.grad) for t in tensors)
        self._add("step", self._known(tensors), at, stale=stale, empty=empty)
        self._applied.update(live)
        self._carried.difference_update(live)

    def _enter_step(self, optimizer: Any, args: tuple, kwargs: dict) -> None:
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        with self.tracer.aside("loop"):
            self._facts_of(optimizer)
            self.refresh_holders()
            if not self._stepping and not has_closure:
                self._step_event(held_by(optimizer))
                self._watch_frozen(held_by(optimizer))
                for listener in self.before_step:
                    listener(optimizer)
        self._stepping.append((quiet := ExitStack(), len(self.events), has_closure))
        if not has_closure:
            quiet.enter_context(self.tracer.mute())

    def _leave_step(self, optimizer: Any, *_: Any) -> None:
        quiet, first_event, has_closure = self._stepping.pop()
        quiet.close()
        self._facts_of(optimizer).steps += 1
        if self._stepping:
            return
        with self.tracer.aside("loop"):
            if has_closure:
                inside = self.events[first_event:]
                if sum(event.kind == "backward" for event in inside) == 1:  # as Lightning runs a step
                    self.events[first_event:] = [replace(event, in_closure=False) for event in inside]
                self._step_event(held_by(optimizer))
                for listener in self.before_step:
                    listener(optimizer)
            for tensor, before, how in self._watched:
                if not torch.equal(fingerprint(tensor), before):
                    parameter = self.tracer.parameter_of(tensor)
                    parameter.moves_while_frozen, parameter.applied_at = how, user_line()
            self._watched = []
        self.observation.saw_step()
        self.observation.stop_if_due()

    def _watch_frozen(self, tensors: list[torch.Tensor]) -> None:
        graded = [(t, self.tracer.parameter_of(t)) for t in tensors if t.grad is not None]
        some_left = any(p not in self._zeroed for _, p in graded)
        for tensor, parameter in graded:
            if not tensor.requires_grad:
                how = (
                    "it no longer requires a gradient, but the optimizer still "
                    "applies its old one, with momentum or decay"
                )
                self._watched.append((tensor, fingerprint(tensor), how))
            elif some_left and parameter in self._zeroed and not is_nonzero(tensor.grad):
                self._watched.append(
                    (
                        tensor,
                        fingerprint(tensor),
                        "its gradient is set to zero, but weight decay or momentum still moves it",
                    )
                )

    def _before_forward(self) -> None:
        if not self._stepping:
            self.observation.stop_if_due()

    def _on_write(self, op: Op, operands: list[torch.Tensor]) -> None:
        if self._stepping:
            return
        target = weight_behind(op.inputs[0])
        source = origin(op.inputs[0], _ALIAS).producer
        owner = source.inputs[0].parameter if source and source.name == "grad" and source.inputs else None
        if op.name == "set_grad" and len(op.inputs) == 1:
            self._zero_by_hand(target, op)
        elif owner and op.name in ("zero", "fill", "mul") and op.attrs.get("in_place"):
            owner.frozen_at = op.at
            self._zeroed.add(owner)
            if op.name != "mul":
                self._zero_by_hand(owner, op)
        elif target and op.name in ("requires_grad", "set_requires_grad"):
            target.frozen_at = op.at
        elif target and "gradient" in op.attrs and op.name not in ("grad", "set_grad") and len(op.inputs) > 1:
            self._update_by_hand(target, op)
        elif target and op.attrs.get("in_place") and self.facts.events is None:
            moved_only = op.name == "set_data" and origin(op.inputs[-1], LAYOUT | _ALIAS).parameter is target
            target.written_at = target.written_at if moved_only else op.at
        elif target and op.attrs.get("in_place") and not target.optimizers and self.observation.backwards:
            self._update_by_hand(target, op)

    def _zero_by_hand(self, parameter: Parameter | None, op: Op) -> None:
        last = self.events[-1] if self.events else None
        if parameter and not self._perturbed and not (last and last.kind == "zero" and last.at == op.at):
            self._add("zero", [parameter], op.at)

    def _update_by_hand(self, parameter: Parameter, op: Op) -> None:
        if any(optimizer.steps for optimizer in parameter.optimizers) or not parameter.has_gradient:
            self._perturbed |= parameter.has_gradient  # as sharpness-aware minimisation does, before its real step
            return
        if not parameter.in_model and self.optimizers and not parameter.optimizers:
            return  # an adversarial input, not a weight
        parameter.moved = True
        if not self._stepped_by_hand and self.observation.backwards:
            self._stepped_by_hand = True
            self._step_event(
                [
                    t
                    for t, p in self.tracer.parameters.values()
                    if p.has_gradient and not any(o.steps for o in p.optimizers)
                ],
                op.at,
            )
            for listener in self.before_step:
                listener(None)
            self.observation.saw_step()
