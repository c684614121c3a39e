"""Tracing a loss function once, into a jaxpr that can be differentiated and inspected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from curry_core.handoff.crash import Crash
from curry_core.preflight.facts import Parameter
from curry_core.source import Location, is_user_file
from curry_jax import crashes, private
from curry_jax.arrays import is_array, is_float, named_leaves
from curry_jax.program import Program, Slot
from curry_jax.tracer import Tracer


@dataclass
class TracedLoss:
    jaxpr: Any
    consts: list[Any]
    names: list[str]
    leaves: list[Any]
    tree: Any
    rebuild: Callable[[list[Any]], Any]  # the function's own result, from the jaxpr's outputs
    at: Location | None

    def __call__(self, arguments: Any) -> Any:
        return self.rebuild(private.eval_jaxpr(self.jaxpr, self.consts, *jax.tree.leaves(arguments)))

    def new_parameters(self) -> list[Parameter]:
        return [
            Parameter(name, tuple(leaf.shape), trainable=is_float(leaf)) for name, leaf in zip(self.names, self.leaves)
        ]

    def closed_over(self) -> dict[int, int]:
        """Which constants are the differentiated leaves themselves: constant's index to leaf's index."""
        positions = {id(leaf): index for index, leaf in enumerate(self.leaves)}
        return {index: positions[id(const)] for index, const in enumerate(self.consts) if id(const) in positions}

    def slots(self, program: Program, parameters: list[Parameter]) -> dict[Slot, Parameter]:
        return {slot: p for slot, p in zip(program.inputs[len(self.consts) :], parameters) if is_float(slot.aval)}


def trace_loss(
    function: Callable[[Any], Any], arguments: Any, on_crash: Callable[[Crash], None], defined: Any = None
) -> TracedLoss:
    """If tracing fails in an array operation, `on_crash` gets the operations up to it, and the error goes on."""
    leaves, tree = jax.tree.flatten(arguments)
    leaves = [leaf if is_array(leaf) else jax.numpy.asarray(leaf) for leaf in leaves]
    seen: dict[str, Any] = {}

    def flat(*leaves: Any) -> list[Any]:
        try:
            seen["leaves"], seen["tree"] = jax.tree.flatten(function(tree.unflatten(leaves)))
        except Exception as error:
            seen["error"] = error
            seen["operands"] = crashes.operands_of(error)
            seen["traced"] = [i for i, value in enumerate(seen["operands"]) if private.is_of_current_trace(value)]
            return [seen["operands"][i] for i in seen["traced"]]
        return [leaf for leaf in seen["leaves"] if isinstance(leaf, jax.Array)]

    closed = jax.make_jaxpr(flat)(*leaves)
    statics = [None if isinstance(leaf, jax.Array) else [leaf] for leaf in seen.pop("leaves", ())]

    def rebuild(outputs: list[Any]) -> Any:
        arrays = iter(outputs)
        return seen["tree"].unflatten([static[0] if static else next(arrays) for static in statics])

    code = getattr(defined, "__code__", None)
    at = Location(code.co_filename, code.co_firstlineno) if code and is_user_file(code.co_filename) else None
    names = [name for name, _ in named_leaves(arguments)]
    traced = TracedLoss(closed.jaxpr, list(closed.consts), names, leaves, tree, rebuild, at)
    if "error" in seen:
        program = Program(traced.jaxpr)
        values = Tracer(program).trace(traced.slots(program, traced.new_parameters())).values
        known = {index: values[slot] for index, slot in zip(seen["traced"], program.outputs) if slot in values}
        if crash := crashes.crash_of(seen["error"], seen["operands"], known):
            on_crash(crash)
        raise seen["error"]
    return traced
