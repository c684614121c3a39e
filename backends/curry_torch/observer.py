"""`curry check` on a PyTorch script: wires the tracer and the watchers together, and gathers their facts."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from curry_core.finding import Skip
from curry_core.handoff.crash import Crash
from curry_core.nested import map_leaves
from curry_core.preflight.facts import Draw
from curry_core.preflight.passes import Pass
from curry_core.script.observation import Observation
from curry_core.source import Location, user_line, user_stack
from curry_core.syntax import search
from curry_core.trace import LAYOUT, Kind, origin
from curry_torch import modules
from curry_torch.arrays import WORDS, rank
from curry_torch.calls import Call
from curry_torch.loaders import LoaderWatch
from curry_torch.loop import LoopWatch
from curry_torch.passes import add_influence, evaluation_pass, training_pass
from curry_torch.probes import looks_loaded
from curry_torch.replicas import ReplicaWatch
from curry_torch.schedules import ScheduleWatch
from curry_torch.tracer import Tracer
from curry_torch.weights import WeightWatch

MAX_KEPT_OPS = 150_000
MAX_EVALUATIONS = 96
FIRST_PASSES, LAST_PASSES = 200, 8  # the training passes between them are let go
PROBED_LOSSES = 2


class Observer:
    def __init__(self, observation: Observation) -> None:
        self.observation, self.facts = observation, observation.facts
        self.tracer = tracer = Tracer(self.facts)
        self.loop, self.loaders = LoopWatch(observation, tracer), LoaderWatch(observation, tracer)
        self.weights, self.replicas = WeightWatch(tracer), ReplicaWatch(observation, tracer)
        self.schedules = ScheduleWatch(self.facts)
        self._mode_set_at: Location | None = None
        self._examples: dict[int, Call] = {}  # a training call of each top-level module
        self._losses: list[weakref.ref] = []
        self._read_a_file = False
        self._seedings: dict[tuple, Draw] = {}
        self._kept_ops = self._evaluations = 0

    def install(self) -> None:
        patches = self.observation.patches
        patches.after(torch.nn.Module, "__init__", modules.note_creation)
        patches.after(torch.nn.Module, "train", self._note_mode)
        patches.after(torch, "load", self._note_loading)
        patches.after(torch, "manual_seed", self._note_seed)
        patches.after(torch.nn.Module, "load_state_dict", self._note_state_dict)
        patches.around(torch.cuda.CUDAGraph, "capture_begin", self._stop_at_capture)
        for watcher in (self.loop, self.loaders, self.schedules):
            watcher.install(patches)
        self.loop.before_step += [self.schedules.note_rate, self.replicas.before_step]
        self.tracer.on_backward = self._backward
        self.observation.collectors.append(self._collect)
        self.observation.crash_finders.append(self._find_crash)
        patches.enter_context(self.tracer.running())

    def _stop_at_capture(self, *_: Any, **__: Any) -> None:
        self.observation.finish("the script began to capture a CUDA graph, whose replays can't be followed")

    def _note_mode(self, module: torch.nn.Module, mode: bool = True) -> None:
        if (not mode and id(module) in self.tracer.modules.roots) or not self.tracer.modules.roots:
            self._mode_set_at = None if mode else user_line()

    def _note_seed(self, seed: int) -> None:
        stack = user_stack()
        draw = self._seedings.setdefault(stack, Draw(stack, "the generator", 0))
        draw.keys.append((self.facts.steps, str(seed).encode()))

    def _note_loading(self, *_: Any, **__: Any) -> None:
        self._read_a_file = True

    def _note_state_dict(self, *_: Any, **__: Any) -> None:
        # Copying one live model into another, as a target network is made, loads nothing.
        at = user_line()
        self.facts.loaded |= self._read_a_file or not (at and ".state_dict()" in at.text)

    def _backward(self, run: Callable[[], Any], loss: torch.Tensor) -> Any:
        self.tracer.before_forward()
        self.observation.saw_backward()
        calls, own = self.tracer.take_calls(), None
        with self.tracer.aside("trace"):
            own = self._add_passes(calls, loss)
        result = self.loop.around_backward(run)
        with self.tracer.aside("parameters"):
            self.weights.after_backward()
            self.replicas.after_backward(own, calls)
        if own and self.tracer.taping:
            seen = [other for other in self.facts.passes if other.loss]
            if sum(other.loss_at == own.loss_at for other in seen) > 1 or len(seen) >= PROBED_LOSSES:
                self.tracer.taping = False
            if sum(other.loss_at == own.loss_at for other in seen) == 1:
                if any(hasattr(tensor, "to_local") for tensor, _ in self.tracer.parameters.values()):
                    self.facts.lose(Skip("sharded weights can't be run again; check on one device"), "influence")
                else:
                    add_influence(self.tracer, own, calls)
        return result

    def _add_passes(self, calls: list[Call], loss: torch.Tensor) -> Pass | None:
        self.facts.words |= WORDS
        self._losses.append(weakref.ref(loss))
        if self._kept_ops > MAX_KEPT_OPS and self.observation.backwards > 1:
            return None
        run, apart = training_pass(self.tracer, calls, loss, user_line())
        needed = set(run.needed)
        # A forward pass that this loss uses wasn't an evaluation after all.
        self.facts.passes = [other for other in self.facts.passes if other.loss or needed.isdisjoint(other.ops)]
        self._add_evaluations(apart, calls)
        run.mode_set_at = self._mode_set_at
        previous = next((other for other in reversed(self.facts.passes) if other.loss_at == run.loss_at), None)
        if previous and previous.input and run.input:
            unchanged = (LAYOUT - {Kind.INDEX}) | {Kind.ARITHMETIC}
            run.fresh_input = origin(run.input, unchanged) is not origin(previous.input, unchanged)
        self.facts.passes.append(run)
        self._kept_ops += len(run.ops)
        trained = [other for other in self.facts.passes if other.loss]
        if len(trained) > FIRST_PASSES + LAST_PASSES or (self._kept_ops > MAX_KEPT_OPS and len(trained) > 32):
            self.facts.passes.remove(trained[-LAST_PASSES - 1])
            self._kept_ops -= len(trained[-LAST_PASSES - 1].ops)
        for call in calls:
            if call.module is not None and call.learns and call not in apart and id(call.module) not in self._examples:
                self._examples[id(call.module)] = Call(
                    call.module, map_leaves(torch.Tensor.detach, call.arguments, torch.is_tensor)
                )
        return run

    def _add_evaluations(self, apart: list[Call], calls: list[Call]) -> None:
        for call in apart:
            if self._evaluations < MAX_EVALUATIONS:
                run = evaluation_pass(self.facts, call, [])
                if run.is_validation or self._evaluations < MAX_EVALUATIONS // 3:
                    self.facts.passes.append(run)
                    self._evaluations += 1

    def _find_crash(self, error: BaseException | None) -> Crash | None:
        crash = self.tracer.failure
        if crash is None or (self.tracer.calls[-1].ops and self.tracer.calls[-1].ops[-1].order > crash.op.order + 50):
            return None
        self.tracer.muted = True
        self._name_parameters()
        if crash.op.name != "backward":
            crash.earlier = [op for run in self.facts.passes[-8:] for op in run.ops] + crash.earlier
        return crash if crash.is_behind(error) else None

    def _name_parameters(self) -> list[torch.nn.Module]:
        tops = modules.top_modules(self.tracer.modules.models(), modules.live_modules())
        modules.describe_parameters(tops, self.tracer.modules, self.tracer.parameter_of)
        return tops

    def _collect(self) -> None:
        self.tracer.muted = True
        with self.tracer.mute(), torch.no_grad():
            self.loaders.collect() if self.facts.events is None else self._collect_training()

    def _collect_training(self) -> None:
        facts, calls = self.facts, self.tracer.take_calls()
        self._add_evaluations([call for call in calls[1:] if not call.learns or facts.finished], calls)
        self.loop.collect()
        tops = self._name_parameters()
        self.weights.collect(tops)
        facts.parameters += [parameter for _, parameter in self.tracer.parameters.values()]
        draws = any(op.drops or op.kind is Kind.RANDOM for run in facts.passes[:8] if run.loss for op in run.needed)
        if draws and not next(search(r"fork_rng|set_rng_state"), None):
            facts.draws += self._seedings.values()
        facts.loaded |= any(map(looks_loaded, tops))
        facts.kept_losses = sum(
            (loss := reference()) is not None and loss.grad_fn is not None for reference in self._losses
        )
        for watcher in (self.loaders, self.schedules, self.replicas):
            watcher.collect()
        with facts.measuring("modes"):
            self._try_evaluation_mode(tops)

    def _try_evaluation_mode(self, tops: list[torch.nn.Module]) -> None:
        """The run is over, so its models can be switched to evaluation mode and tried."""
        trained = [top for top in tops if any(self.tracer.parameter_of(p).has_gradient for p in top.parameters())]
        if trained:
            self.facts.wrong_modes = [
                entry for top in trained for entry in modules.wrong_modes(top, self.tracer.modules)
            ]
        evaluated = any(run.training is False and not run.loss for run in self.facts.passes)
        if evaluated or (rank() is not None and self.facts.bypassed_sync is None):
            return  # a sharded model would wait for the other ranks
        for example in list(self._examples.values())[:4]:
            model = modules.unwrapped(example.module).eval()
            with Tracer(self.facts, holds=False).running() as tracer:
                model(*example.arguments[0], **example.arguments[1])
            self.facts.eval_probes += [evaluation_pass(self.facts, call, []) for call in tracer.calls[1:]]
