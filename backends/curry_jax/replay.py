"""Runs parts of a traced program again, on values that were saved from a real step."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curry_core.preflight.facts import Facts
from curry_core.preflight.influence import Probe, measure_influence
from curry_core.preflight.passes import Pass
from curry_core.trace import Kind, Op, Value
from curry_jax.arrays import is_key, to_numpy
from curry_jax.program import Program, Slot, quickly_compiled
from curry_jax.tracer import Trace


class Replayer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._compiled: dict[tuple[Slot, ...], tuple[list[Slot], Callable]] = {}

    def _given(self, slots: list[Slot], values: list[Any]) -> dict[Slot, Any]:
        def typed(slot: Slot, value: Any) -> Any:
            wraps = is_key(slot.aval) and not is_key(value)
            return jax.random.wrap_key_data(value, impl=slot.aval.dtype._impl.name) if wraps else value

        return {slot: typed(slot, value) for slot, value in zip(slots, values)}

    def read(self, inputs: Mapping[Slot, Any], wanted: list[Slot]) -> dict[Slot, Any]:
        """The wanted values, as far as the inputs at hand determine them."""
        found = {slot: inputs[slot] for slot in wanted if slot in inputs}
        rest = tuple(
            slot
            for slot in dict.fromkeys(wanted)
            if slot.node and (len(inputs) == len(self.program.inputs) or self._follows(slot, inputs))
        )
        if rest and rest not in self._compiled:
            needed = self.program.needed_for(rest)[1]
            self._compiled[rest] = (
                needed,
                quickly_compiled(lambda values: self.program.run(self._given(needed, values), rest)),
            )
        if rest:
            needed, function = self._compiled[rest]
            found |= zip(rest, function([inputs[slot] for slot in needed]))
        return found

    def _follows(self, slot: Slot, inputs: Mapping[Slot, Any]) -> bool:
        return all(needed in inputs for needed in self.program.needed_for([slot])[1])

    def fill_in(
        self, run: Pass, trace: Trace, inputs: Mapping[Slot, Any], facts: Facts, first: bool, influence: bool
    ) -> None:
        """Add a pass's samples and lookups; and for the first, its scores and on request its influence."""
        values = run.data_values() + [head.prediction for head in run.heads if first]
        values += [mask for _, mask in run.attention_masks] if first else []
        lookups = _lookups(run, trace) if run.loss else []
        found = self.read(
            inputs, [trace.slots[value] for value in values if value in trace.slots] + [slot for _, slot, _ in lookups]
        )
        arrays = {value: to_numpy(found[slot]) for value in values if (slot := trace.slots.get(value)) in found}
        run.take_samples(arrays.get, np.asarray, scores=first)
        for op, slot, sizes in lookups:
            if slot in found and found[slot].size:
                largest = np.asarray(found[slot]).reshape(-1, len(sizes)).max(0)
                run.lookups += [(op, int(index), size) for index, size in zip(largest, sizes)]
        if influence:
            with facts.measuring("influence"):
                measure_influence(run, self._probe(trace, inputs), np.asarray)

    def _probe(self, trace: Trace, inputs: Mapping[Slot, Any]) -> Probe:
        batch_statistics = {
            slot
            for op, group in trace.groups.items()
            if op.kind is Kind.BATCH_NORM
            for node in group.nodes
            if node.name == "reduce_sum"
            for slot in node.outputs
        }

        def probe(output: Value, index: tuple, sources: list[Value], watched: list[Value], reduce: Callable) -> dict:
            if output not in trace.slots:
                return {}
            nudged = {
                trace.slots[value]: value for value in (*sources, *watched) if value in trace.slots and value.is_float
            }
            needed = self.program.needed_for([trace.slots[output]])[1]

            def mix(nudges: list[Any], values: list[Any]) -> Any:
                by_slot = dict(zip(nudged, nudges))

                def edit(slot: Slot, value: Any) -> Any:
                    value = jax.lax.stop_gradient(value) if slot in batch_statistics else value
                    return value + by_slot[slot] if slot in by_slot else value

                row = self.program.run(self._given(needed, values), [trace.slots[output]], edit)[0][index]
                return (row * np.random.default_rng(0).uniform(0.1, 1, row.shape)).sum()

            def touched(values: list[Any]) -> list[Any]:
                zeros = [jnp.zeros(slot.shape, slot.aval.dtype) for slot in nudged]
                return [
                    jnp.abs(gradient) > 0
                    for gradient in jax.vjp(lambda nudges: mix(nudges, values), zeros)[1](jnp.ones(()))[0]
                ]

            masks = map(np.asarray, quickly_compiled(touched)([inputs[slot] for slot in needed]))
            return {
                value: reduce(value, mask)
                for value, mask in zip(nudged.values(), masks)
                if value in sources or mask.any()
            }

        return probe


def _lookups(run: Pass, trace: Trace) -> list[tuple[Op, Slot, list[int]]]:
    """The indices that data gives to tables, predictions and one-hot encodings, with the sizes they must stay below."""
    found = []
    for op in run.needed:
        indices = [
            value for value in op.inputs if value.is_data and "int" in value.triple.dtype and value in trace.slots
        ]
        if not indices or op not in trace.groups:
            continue
        if op.kind is Kind.ONE_HOT:
            found.append((op, trace.slots[indices[0]], [op.outputs[0].shape[-1]]))
        elif op.kind is Kind.CROSS_ENTROPY:
            found.append((op, trace.slots[indices[0]], [op.inputs[0].shape[op.attrs.get("axis", -1)]]))
        elif op.kind in (Kind.EMBEDDING, Kind.INDEX) and op.inputs[0].weighted:
            for node in trace.groups[op].nodes:
                if node.name == "gather" and (axes := node.eqn.params["dimension_numbers"].start_index_map):
                    found.append((op, node.inputs[1], [node.inputs[0].shape[axis] for axis in axes]))
    return found[:16]
