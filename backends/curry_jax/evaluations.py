"""Calls that run the model without differentiating it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax

from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Pass
from curry_core.source import user_stack
from curry_core.trace import LAYERS, Kind, Op
from curry_jax.arrays import is_array
from curry_jax.program import Program
from curry_jax.replay import Replayer
from curry_jax.tracer import Tracer

CALLS_A_PLACE = 8
MAX_PASSES = 48


class EvaluationWatch:
    def __init__(self, facts: Facts, known_shapes: set[tuple]) -> None:
        self.facts, self.known_shapes = facts, known_shapes
        self._calls: Counter = Counter()
        self._programs: dict[Any, tuple[Tracer, Replayer]] = {}

    def _is_wanted(self) -> bool:
        self._calls[stack := user_stack()] += 1
        return (
            bool(stack and self.known_shapes) and self._calls[stack] <= CALLS_A_PLACE and self._calls.total() <= 10_000
        )

    def saw_compiled_call(self, function: Any, args: tuple, kwargs: dict) -> None:
        leaves = jax.tree.leaves((args, kwargs))
        if (
            not hasattr(function, "trace")
            or any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves)
            or not self._is_wanted()
        ):
            return
        closed = function.trace(*args, **kwargs).jaxpr
        # Static arguments are leaves too: pass over those that the jaxpr has no place for.
        remaining = iter(leaves)
        given = [next(leaf for leaf in remaining if _fits(leaf, aval)) for aval in closed.in_avals]
        self._add(closed, given)

    def saw_eager_call(self, function: Callable[[], Any]) -> None:
        if self._is_wanted():
            self._add(jax.make_jaxpr(lambda: [leaf for leaf in jax.tree.leaves(function()) if is_array(leaf)])(), [])

    def saw_eager_dropout(self) -> None:
        stack = user_stack()
        if self._is_wanted():
            op = Op(Kind.DROPOUT, "Dropout", (), stack[0], attrs={"active": True})
            self.facts.passes.append(Pass([op], stack=stack[1:] or stack, step=self.facts.steps))

    def _add(self, closed: Any, given: list[Any]) -> None:
        if sum(not run.loss for run in self.facts.passes) >= MAX_PASSES:
            return
        if closed.jaxpr not in self._programs:
            program = Program(closed.jaxpr)
            self._programs[closed.jaxpr] = Tracer(program, self.known_shapes), Replayer(program)
        tracer, replayer = self._programs[closed.jaxpr]
        trace = tracer.trace({})
        run = Pass(trace.ops, stack=user_stack(), step=self.facts.steps)
        if any(op.kind in LAYERS for op in trace.ops) and run.is_validation:
            inputs = dict(zip(tracer.program.inputs, [*closed.consts, *given]))
            replayer.fill_in(run, trace, inputs, self.facts, first=False, influence=False)
            self.facts.passes.append(run)


def _fits(leaf: Any, aval: Any) -> bool:
    return leaf.shape == aval.shape if is_array(leaf) else isinstance(leaf, int | float) and not aval.shape
