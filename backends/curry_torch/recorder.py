"""Watches a PyTorch run. An unsampled step keeps two numbers on the device, and does nothing else."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from curry_core.health.inputs import FIRST_PROBE
from curry_core.health.run import Run
from curry_core.patching import Patches
from curry_core.source import Location, user_line
from curry_torch import graph
from curry_torch.arrays import local, rank
from curry_torch.input_probe import InputProbe
from curry_torch.modules import note_creation
from curry_torch.probes import held_by
from curry_torch.sampling import Names, Sampling

MAX_SKIPPED_STEPS = 40  # by then a loss scaler's scale is too small to be the cause
CAPTURED = "the step is replayed from a CUDA graph, where curry can't see it"
_is_compiling = torch.compiler.is_dynamo_compiling


def _kept(loss: torch.Tensor) -> torch.Tensor:
    """A compiled function may write its next result over this one."""
    return loss.detach().clone() if "Compiled" in type(loss.grad_fn).__name__ else loss.detach()


class Recorder:
    def __init__(self, run: Run, model: Any, optimizer: Any) -> None:
        self.run = run
        self.names = Names(run, model if isinstance(model, torch.nn.Module) else None)
        given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._only = {id(getattr(own, "optimizer", own)) for own in given}  # wrappers keep theirs in `.optimizer`
        self._has_optimizer = bool(given)
        self._next = 1  # the next sampled step
        self._sampling: Sampling | None = None
        self._probe: InputProbe | None = None
        self._probes_inputs = True
        self._loss: torch.Tensor | None = None
        self._unscaled: torch.Tensor | None = None
        self._at: Location | None = None
        self._losses: list[torch.Tensor] = []
        self._sentinels: list[torch.Tensor] = []
        self._sentinel_of: dict[int, torch.Tensor | None] = {}
        self._by_hand: list[torch.Tensor] = []
        self._depth = self._skipped = 0
        self._in_closure = self._open_by_hand = self._capturing = False

    def install(self) -> Patches:
        patches = Patches()
        patches.callback(graph.hooks_in_use.clear)
        patches.callback(self._finish)
        original = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if _is_compiling() or self._capturing or self.run.broken or torch._C._current_graph_task_id() >= 0:
                return original(tensors, *args, **kwargs)
            self._before_backward(tensors if isinstance(tensors, torch.Tensor) else tensors[0])
            original(tensors, *args, **kwargs)
            if not self._has_optimizer:
                self._after_backward_by_hand()

        patches.set(torch.autograd, "backward", backward)
        patches.after(torch.optim.Optimizer, "__init__", lambda *_, **__: setattr(self, "_has_optimizer", True))
        patches.after(torch.amp.GradScaler, "scale", self._note_scaling)
        if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
            patches.after(torch.autograd.graph.saved_tensors_hooks, "__enter__", graph.note_hooks)
        # A capture allows no transfer, and what it is given is overwritten by each replay.
        patches.after(torch.cuda.CUDAGraph, "capture_begin", lambda *_, **__: setattr(self, "_capturing", True))
        patches.after(torch.cuda.CUDAGraph, "capture_end", lambda *_, **__: setattr(self, "_capturing", False))
        if not self.names.models:
            patches.after(torch.nn.Module, "__init__", note_creation)
        patches.callback(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        patches.callback(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        return patches

    def _note_scaling(self, scaler: Any, outputs: Any) -> None:
        if scaler.is_enabled() and torch.is_tensor(outputs) and not self._capturing:
            self._unscaled = _kept(outputs)
            self._skipped += 1
            # The optimizer's hooks never run while every step is skipped.
            if self._skipped % MAX_SKIPPED_STEPS == 0 and not self._unscaled.isfinite().all():
                with self.run.guarded():
                    self._flush()
                    self.run.add_steps(self.run.step + 1, [float(self._unscaled.mean())], [0], user_line())
                self.run.announce()

    def _current(self) -> Sampling | None:
        if self._sampling is None and self.run.step + 1 == self._next and not self.run.broken:
            self.run.rank, self.run.process = rank(), os.getpid()
            self._sampling = Sampling(self.run, self.names, self.run.is_deep(self._next))
        return self._sampling

    def _before_backward(self, loss: Any) -> None:
        if self._open_by_hand:
            self._end_step(None)
        if not isinstance(loss, torch.Tensor):
            return
        self._loss, self._unscaled = _kept(loss) if self._unscaled is None else self._unscaled, None
        if (sampling := self._current()) and not sampling.saw_graph:
            with self.run.guarded(), torch.no_grad():
                self._at = user_line()
                nodes = graph.nodes_of(loss)
                if not self._has_optimizer:
                    self._by_hand = [node.variable for node in nodes if hasattr(node, "variable")]
                sampling.read_graph(nodes)
                self._probe_inputs(sampling, nodes)

    def _probe_inputs(self, sampling: Sampling, nodes: dict) -> None:
        probe, self._probe = self._probe, None
        try:
            costs = probe.costs(nodes) if probe else {}
        except Exception as error:
            costs = None
            self.run.cannot_see("inputs", f"the model could not be run again: {error!r}")
        self._probes_inputs &= costs is not None
        sampling.packet.add("input_costs", (costs or {}).items())

    def _after_backward_by_hand(self) -> None:
        """With no optimizer, a step runs from one backward pass to the next."""
        self._open_by_hand = True
        with self.run.guarded(), torch.no_grad():
            if sampling := self._current():
                sampling.before_update(self._by_hand)
                sampling.read_gradients(None)
            self._note_step(0, lambda: self._by_hand, None)

    def _before_step(self, optimizer: Any, args: tuple, kwargs: dict) -> None:
        if _is_compiling() or self.run.broken or (self._only and id(optimizer) not in self._only):
            return
        if self._capturing:
            return self.run.cannot_see("anything", CAPTURED)
        self._depth += 1
        if self._depth > 1:
            return
        self._has_optimizer, self._open_by_hand = True, False
        self._in_closure = (len(args) > 1 and args[1] is not None) or kwargs.get("closure") is not None
        if sampling := self._current():
            with self.run.guarded(), torch.no_grad():
                sampling.before_update(held_by(optimizer))
        if not self._in_closure:
            self._read_gradients(optimizer)

    def _read_gradients(self, optimizer: Any) -> None:
        try:
            self._note_step(id(optimizer), lambda: held_by(optimizer), vars(optimizer).get("found_inf"))
            if self._sampling:
                # A fused optimizer unscales the gradients itself.
                self._sampling.read_gradients(None if self._in_closure else vars(optimizer).get("grad_scale"))
        except Exception:
            with self.run.guarded():
                raise

    def _note_step(self, key: int, tensors: Callable[[], list[torch.Tensor]], skipped: torch.Tensor | None) -> None:
        if key not in self._sentinel_of or self._sampling:
            # A non-finite gradient flows on to the first layers, so one small tensor there stands for all.
            graded = [t for t in tensors() if t.grad is not None][:4]
            self._sentinel_of[key] = min(graded, key=lambda t: t.numel(), default=None)
        weight = self._sentinel_of[key]
        gradient = None if weight is None else weight.grad
        loss = self._loss if self._loss is None or not self._loss.ndim else self._loss.mean()
        if gradient is not None:
            plain = type(gradient) is torch.Tensor and not (gradient.is_sparse or gradient.requires_grad)
            gradient = (gradient if plain else local(gradient)).sum(dtype=torch.float32)
        sentinel = gradient if gradient is not None else loss if loss is not None else torch.zeros(())
        loss = loss if loss is not None else torch.zeros_like(sentinel)
        if skipped is not None:
            loss, sentinel = (
                torch.where(skipped.sum() > 0, value.nan_to_num(0, 0, 0), value) for value in (loss, sentinel)
            )
        self._losses.append(loss)
        self._sentinels.append(sentinel)
        self._skipped = 0

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if _is_compiling() or not self._depth or (self._only and id(optimizer) not in self._only):
            return
        self._depth -= 1
        if not self._depth and not self.run.broken:
            if self._in_closure:
                self._read_gradients(optimizer)
            self._end_step(optimizer)

    def _end_step(self, optimizer: Any) -> None:
        self.run.step += 1
        sampling, self._sampling, self._open_by_hand = self._sampling, None, False
        if sampling:
            with self.run.guarded(), torch.no_grad():
                if isinstance(optimizer, torch.optim.LBFGS):
                    self.run.cannot_see("updates", "LBFGS chooses its own step length")
                else:
                    sampling.after_update()
                self._flush(sampling)
                self._next = self.run.next_sampled(self.run.step + 1)
            self.run.announce()
        if self._probes_inputs and self._next == self.run.step + 1 >= FIRST_PROBE and self.run.is_deep(self._next):
            self._arm_probe()

    def _arm_probe(self) -> None:
        dynamo = sys.modules.get("torch._dynamo")
        if (
            (dynamo and dynamo.utils.counters.get("frames"))
            or (dynamo and dynamo.utils.counters.get("stats"))
            or self.run.rank is not None
        ):
            self._probes_inputs = False
            self.run.cannot_see("inputs", "a compiled or distributed model is not run again")
        elif self._probe is None:
            self._probe = InputProbe(self.run, self.names.models)

    def _flush(self, sampling: Sampling | None = None) -> None:
        packet = sampling.packet if sampling else Sampling(self.run, self.names, False).packet
        if not self._losses:
            return
        device = self._losses[0].device
        for name, values in (("losses", self._losses), ("sentinels", self._sentinels)):
            packet.entries[name, None] = torch.stack(
                [v if v.device == device and type(v) is torch.Tensor else local(v).to(device) for v in values]
            )
        vector, unpack = packet.pack(lambda parts: torch.cat([part.reshape(-1).to(device) for part in parts]))
        found = unpack(vector.float().numpy(force=True))  # the one transfer
        self._losses, self._sentinels = [], []
        self.run.add_steps(self.run.step, found["losses", None], found["sentinels", None], self._at)
        if sampling:
            self.run.add_sample(self.run.step, found)

    def _finish(self) -> None:
        if self._probe:
            self._probe.close()
        with self.run.guarded():
            self.run.step += self._open_by_hand
            self._flush()
