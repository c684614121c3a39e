"""`curry check` on a JAX script. Each traced step sends its values to the host, where they become facts."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from curry_core.finding import Skip
from curry_core.handoff.crash import Crash
from curry_core.patching import Patches, when_imported
from curry_core.preflight.facts import Optimizer, Schedule, State, brief
from curry_core.preflight.samples import digest
from curry_core.script.observation import MAX_BACKWARDS, Observation
from curry_core.source import Location, user_line, user_stack
from curry_core.syntax import search
from curry_jax import private
from curry_jax.arrays import WORDS, device_index, is_array, is_float, plain
from curry_jax.draws import DrawWatch
from curry_jax.evaluations import EvaluationWatch
from curry_jax.history import History, Snapshot, Updater, snapshot, spread, thinned
from curry_jax.hooks import hook_calls, hook_gradients
from curry_jax.layers import hook_dropout
from curry_jax.losses import TracedLoss, trace_loss
from curry_jax.optimizers import hook_updates, unmatched_clauses
from curry_jax.program import Program, quickly_compiled
from curry_jax.replay import Replayer
from curry_jax.shapes import Surveyed
from curry_jax.sites import Site, describe_training
from curry_jax.tracer import Tracer

MAX_PASSES = 32
SECONDS_TO_END_A_SCAN = 2.0


class Enough(Exception):
    """Raised in a callback, to break out of a scan that would run the whole training."""


class Observer:
    def __init__(self, observation: Observation) -> None:
        self.observation, self.facts = observation, observation.facts
        self._known_shapes: set[tuple] = set()
        self.draws, self.evaluations = DrawWatch(self.facts), EvaluationWatch(self.facts, self._known_shapes)
        self._histories: dict[tuple, History] = {}
        self._sites: dict[tuple, Site] = {}  # the most recently traced last
        self._gradients: list[tuple[Site, Snapshot, dict | None]] = []  # what the running call has sent so far
        self._updates: list[tuple[History, Updater, int, dict, bytes, bytes]] = []
        self._sent: Counter = Counter()
        self._break_at: int | None = None
        self._call_began = 0.0
        self._busy = False  # with curry's own JAX work, or inside a loss
        self._surveyed = Surveyed()
        self._last_inputs: list[Any] = []
        self._fresh = False
        self._schedules: list[tuple[Callable, Location | None]] = []
        self._suspects_decay = False

    def install(self) -> None:
        self._patches = patches = Patches()
        hook_calls(patches, self._call)
        hook_gradients(patches, self._differentiate)
        hook_dropout(patches, lambda: None if self._busy else self.evaluations.saw_eager_dropout())
        self.draws.install(patches)
        when_imported("optax", lambda optax: self._aside(self._hook_optax, optax, areas=("state", "parameters")))
        when_imported("flax.nnx", lambda nnx: patches.after(nnx.Optimizer, "__init__", self._note_filter))
        when_imported(
            "flax.linen",
            lambda linen: patches.after(linen.Module, "apply", partial(self._note_apply, linen.Module.apply)),
        )
        self.observation.collectors.append(self._collect)
        self.observation.crash_finders.append(self._find_crash)

    def _hook_optax(self, optax: Any) -> None:
        hook_updates(self._patches, optax, self._on_update)
        for owner in (optax, optax._src.transform):
            self._patches.after(
                owner, "scale_by_schedule", lambda step_size_fn: self._schedules.append((step_size_fn, user_line()))
            )
        self._patches.after(optax, "add_decayed_weights", lambda *_, **__: setattr(self, "_suspects_decay", True))

    def _note_filter(self, _: Any, model: Any, *__: Any, wrt: Any = ..., **___: Any) -> None:
        with self.facts.measuring():
            self.facts.unmatched_filters = [*(self.facts.unmatched_filters or ()), *unmatched_clauses(model, wrt)]

    def _note_apply(self, apply: Callable, /, *args: Any, **kwargs: Any) -> None:
        if private.is_eager() and not self._busy:
            self._aside(self.evaluations.saw_eager_call, lambda: apply(*args, **kwargs))

    def _aside(self, work: Callable, *args: Any, areas: tuple = ()) -> None:
        before = self._busy
        self._busy = self.draws.paused = True
        with self.facts.measuring(*areas):
            work(*args)
        self._busy, self.draws.paused = before, False

    def _call(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        if self._busy:
            return function(*args, **kwargs)
        self._call_began = time.monotonic()
        given = [leaf for leaf in jax.tree.leaves((args, kwargs)) if is_array(leaf)]
        try:
            result = self._surveyed.call(function, args, kwargs)
            if self._sites:
                jax.block_until_ready(result)
                jax.effects_barrier()
        except Exception:
            if self._break_at is None:
                raise
        if self._gradients or self._updates:
            self._fresh = not any(
                leaf is earlier for leaf in given if leaf.ndim > 1 for earlier in self._last_inputs[-8:]
            )
            self._last_inputs = given
            self._take_in()
        else:
            self._aside(self.evaluations.saw_compiled_call, function, args, kwargs)
            self.observation.stop_if_due()
        if self._break_at is not None:
            self.observation.finish()
        return result

    def _differentiate(self, loss: Callable, arguments: Any, value_and_grad: Callable, defined: Callable) -> Any:
        if self._busy:
            return None  # a gradient inside a loss is part of that loss
        eager, stack = private.is_unbatched_eager(), user_stack()
        if eager:
            self.observation.stop_if_due()
        self._busy, self.draws.loss = True, hash(stack) or 1
        try:
            traced = trace_loss(loss, arguments, self._surveyed.note, defined)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            if not eager:
                raise
            reason = f"the loss depends on Python's view of its values, so it can't be traced ({brief(error)})"
            self.facts.lose(Skip(reason), "trace", "influence")
            traced = None
            result = value_and_grad(loss)(arguments)
        finally:
            self._busy, self.draws.loss = False, 0
        result = value_and_grad(traced)(arguments) if traced else result
        with self.facts.measuring("trace", "parameters"):
            self._send(traced or trace_loss(lambda _: 0.0, arguments, print), stack, *result)
        if private.is_eager():
            self._take_in(may_stop=False)
        return result

    def _send(self, traced: TracedLoss, stack: tuple[Location, ...], value: Any, gradients: Any) -> None:
        shapes = tuple(leaf.shape for leaf in traced.leaves)
        self._known_shapes.update(shape for shape in shapes if len(shape) > 1)
        identity = (stack[:2], tuple(traced.names), shapes)
        if identity not in self._histories:
            self._histories[identity] = History(traced.new_parameters(), stack[0] if stack else None)
        history = self._histories[identity]
        key = (identity, tuple(str(var.aval) for var in traced.jaxpr.constvars), len(traced.jaxpr.eqns))
        if (site := self._sites.pop(key, None)) is None:
            program = Program(traced.jaxpr)
            closed_over = {
                program.inputs[const]: history.parameters[leaf] for const, leaf in traced.closed_over().items()
            }
            site = Site(
                history,
                Tracer(program, self._known_shapes),
                Replayer(program),
                traced.slots(program, history.parameters),
                closed_over,
                traced.at,
            )
        self._sites[key] = site
        leaves = jax.tree.leaves(gradients)
        site.gradient_ids = list(map(id, leaves))
        numbers = [leaf if is_float(leaf) else np.zeros(()) for leaf in leaves]
        inputs = list(map(plain, [*traced.consts, *traced.leaves]))
        private.emit(
            partial(self._receive_gradients, site), [device_index(), jax.tree.leaves(value)[0], *numbers, *inputs]
        )

    def _receive_gradients(self, site: Site, device: Any, loss: Any, *values: Any) -> None:
        """This runs on the runtime's own threads, where JAX can't be used."""
        count, device = len(site.history.parameters), int(device)
        self._sent[site, device] += 1
        sent = self._sent[site, device]
        if (
            sent > self.observation.limit
            and self._break_at is None
            and time.monotonic() > self._call_began + SECONDS_TO_END_A_SCAN
        ):
            self._break_at = max(self._sent.values()) + 2  # every device leaves at the same step
            logging.getLogger("jax._src.debugging").disabled = logging.getLogger("jax._src.callback").disabled = True
        if self._break_at is not None and sent >= self._break_at:
            raise Enough
        if sent <= max(self.observation.limit, MAX_PASSES):
            arrays = list(map(np.asarray, values))
            slots, inputs = site.tracer.program.inputs, arrays[count:]
            site.received += not device
            kept = {
                slot: np.array(a) for slot, a in zip(slots, inputs) if site.received == 1 or slot not in site.parameters
            }
            seen = snapshot(device, float(np.asarray(loss)), inputs[len(inputs) - count :], arrays[:count])
            self._gradients.append((site, seen, kept if not device and site.received <= MAX_PASSES else None))

    def _on_update(self, at: Location | None, init: Callable, update: Callable, given: tuple, result: tuple) -> None:
        if self._busy:
            return
        with self.facts.measuring("state"):
            leaves, tree = jax.tree.flatten(given[0])
            if (found := self._history_of(leaves)) is None:
                return
            history, positions = found
            if (key := (user_line(), tuple(positions))) not in history.updaters:
                history.updaters[key] = Updater(
                    Optimizer(at), State("optimizer", user_line(), changes=False), init, update, tree, positions
                )
            states = [
                [plain(leaf) for leaf in jax.tree.leaves(state) if is_array(leaf)] for state in (given[1], result[1])
            ]
            before, after = ([leaf for i, leaf in enumerate(state) if i < 4 or not leaf.ndim] for state in states)
            receiver = partial(self._receive_update, history, history.updaters[key], len(before))
            sent = [*leaves, *jax.tree.leaves(result[0]), *before, *after]
            private.emit(receiver, [device_index(), *map(thinned, sent)])
        if private.is_eager():
            self._take_in()

    def _history_of(self, gradients: list[Any]) -> tuple[History, list[int]] | None:
        sites = list(self._sites.values())[::-1]
        for site in sites if not private.is_eager() else sites[:2]:
            if gradients and all(id(leaf) in site.gradient_ids for leaf in gradients):
                positions = [site.gradient_ids.index(id(leaf)) for leaf in gradients]
                if all(site.history.parameters[i].shape == leaf.shape for i, leaf in zip(positions, gradients)):
                    return site.history, positions
        shapes = [leaf.shape for leaf in gradients]
        for site in sites:
            own = [parameter.shape for parameter in site.history.parameters]
            starts = [start for start in range(len(own)) if own[start : start + len(shapes)] == shapes]
            if len(starts) == 1:
                return site.history, list(range(starts[0], starts[0] + len(shapes)))
        return None

    def _receive_update(self, history: History, updater: Updater, states: int, device: Any, *values: Any) -> None:
        count, device = len(updater.leaves), int(device)
        self._sent[updater, device] += 1
        if self._sent[updater, device] <= max(self.observation.limit, MAX_PASSES):
            samples = spread(values)
            applied = dict(zip(updater.leaves, zip(samples[:count], samples[count : 2 * count])))
            before, after = (
                digest(b"".join(s.tobytes() for s in part))
                for part in (samples[2 * count :][:states], samples[2 * count + states :])
            )
            self._updates.append((history, updater, device, applied, before, after))

    def _take_in(self, may_stop: bool = True) -> None:
        """On the main thread, after a call: turn what it sent into facts, and count its steps."""
        gradients, updates, sent = self._gradients, self._updates, self._sent
        self._gradients, self._updates, self._sent = [], [], Counter()
        self.draws.next_round()
        self.facts.words |= WORDS
        for site, seen, inputs in gradients:
            site.history.called_at = site.history.called_at or user_line()
            changed = site.history.add(seen)
            if not seen.device:
                self.observation.saw_backward()
                if inputs is not None and "trace" not in self.facts.unavailable:
                    self._aside(site.add_pass, self.facts, seen, inputs, self._fresh, areas=("trace",))
                if changed and not site.history.updaters and not self._expects_optax(site):
                    self.observation.saw_step()
        for (updater, device), count in sent.items():
            own = [entry for entry in updates if entry[1] is updater and entry[2] == device]
            if not own:
                continue
            steps = own[0][0].snapshots.get(device, [])
            aligned = sum(site.history is own[0][0] and seen.device == device for site, seen, _ in gradients) == len(
                own
            )
            for seen, entry in zip(steps[-len(own) :], own) if aligned else zip(steps[-1:], own[-1:]):
                seen.applied |= entry[3]
            if not device:
                updater.state.given += [entry[4] for entry in own]
                updater.state.changes |= any(entry[4] != entry[5] for entry in own)
                updater.facts.steps += count
                for _ in range(count):
                    self.observation.saw_step()
        if may_stop or self.observation.backwards >= MAX_BACKWARDS:
            self.observation.stop_if_due()

    def _expects_optax(self, site: Site) -> bool:
        """Outside `jit`, the first gradient arrives before its optimizer has shown itself."""
        return len(site.history.snapshots[0]) == 1 and next(search(r"\boptax\b"), None) is not None

    def _find_crash(self, error: BaseException | None) -> Crash | None:
        return next(iter(self._surveyed.crashes(error)), None)

    def _collect(self) -> None:
        self._busy = True
        describe_training(self.facts, list(self._sites.values()), self._suspects_decay)
        for schedule, at in self._schedules[:1] if self._sites else ():
            with self.facts.measuring():
                rates = quickly_compiled(jax.vmap(schedule))(np.arange(self.facts.steps))
                self.facts.schedules.append(Schedule(at, np.abs(np.asarray(rates)).tolist()))
