"""One sample's statistics, reduced inside a second compilation of the user's step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from curry_core.health import statistics
from curry_core.health.inputs import is_content
from curry_core.health.run import Run
from curry_core.health.statistics import Packet, block_of, rows_of
from curry_core.preflight.passes import Pass
from curry_core.source import Location
from curry_core.syntax import definition_of
from curry_core.trace import LAYERS, NORMS, Kind, Op, Value, origin
from curry_jax import private
from curry_jax.arrays import everywhere, is_float
from curry_jax.losses import TracedLoss
from curry_jax.program import Program, Slot
from curry_jax.tracer import Trace, Tracer

_ACTIVATIONS = {Kind.RELU: "relu", Kind.SMOOTH_RELU: "smooth_relu", Kind.TANH: "tanh", Kind.SIGMOID: "sigmoid"}
_RISKY = frozenset({"log", "sqrt", "rsqrt", "norm", "std", "pow", "acos", "asin"})


class Sampler:
    def __init__(self, run: Run, traced: TracedLoss, model: str, input_names: dict[int, str]) -> None:
        self.run, self.traced, self.program = run, traced, Program(traced.jaxpr)
        parameters = traced.new_parameters()
        self.trace: Trace = Tracer(self.program).trace(traced.slots(self.program, parameters))
        self.run_pass = Pass(self.trace.ops, self.trace.values.get(self.program.outputs[0]))
        uses = {p: op for op in reversed(self.trace.ops) for value in op.inputs if (p := origin(value).parameter)}
        self.places: dict[int, int] = {}  # by leaf
        for index, parameter in enumerate(parameters):
            if len(parameter.shape) > 1 and parameter.trainable:
                name = model + parameter.name.removesuffix(".kernel").removesuffix(".weight")
                at = definition_of(parameter.name) or (uses[parameter].at if parameter in uses else None)
                self.places[index] = run.layer(name, at, model=model)
        self._by_parameter = {parameters[index]: place for index, place in self.places.items()}
        self._inputs: dict[int, Slot] = {}
        self._outputs: dict[int, tuple[str | None, Slot, Slot]] = {}  # kind, what is measured, the output
        self._follow_layers()
        self._content = self._content_inputs(input_names)

    @property
    def risky_line(self) -> Location | None:
        """Where a NaN most likely starts, if only one line takes a log, a root or a norm."""
        lines = {op.at for op in self.run_pass.live if op.name in _RISKY}
        return lines.pop() if len(lines) == 1 else None

    def _follow_layers(self) -> None:
        slots, layers = self.trace.slots, self.run.layers
        latest: dict[Value, tuple[int, int, bool]] = {}  # the nearest layer upstream, and whether normalised since
        for op in self.trace.ops:
            before = max((latest[value] for value in op.inputs if value in latest), default=None)
            place = self._place_of(op)
            if place is not None:
                if before and before[1] != place:
                    layers[before[1]].hidden = True
                if place not in self._outputs and op.outputs[0] in slots:
                    layers[place].depth, layers[place].upstream = (
                        len(self._outputs),
                        before[1] if before and not before[2] else None,
                    )
                    self._outputs[place] = None, slots[op.outputs[0]], slots[op.outputs[0]]
                    for value in op.inputs:
                        if value.is_float and value.shape and value in slots and not origin(value).parameter:
                            self._inputs[place] = slots[value]
                before = op.order, place, False
            elif before:
                before = before[0], before[1], before[2] or op.kind in NORMS or op.name == "rsqrt"
                kind = _ACTIVATIONS.get(op.kind) if op.name not in ("leaky_relu", "elu") else None
                if (
                    kind
                    and self._outputs.get(before[1], (True,))[0] is None
                    and op.outputs[0] in slots
                    and op.outputs[0].shape
                ):
                    measured = op.inputs[0] if kind == "smooth_relu" else op.outputs[0]
                    self._outputs[before[1]] = kind, slots[measured], slots[op.outputs[0]]
                    layers[before[1]].activation = kind
            latest |= dict.fromkeys(op.outputs, before) if before else {}

    def _place_of(self, op: Op) -> int | None:
        return (
            next((self._by_parameter[p] for v in op.inputs if (p := origin(v).parameter) in self._by_parameter), None)
            if op.kind in LAYERS
            else None
        )

    def _content_inputs(self, names: dict[int, str]) -> dict[str, Slot]:
        """The batches among the loss's constants that reach a layer, if there are several."""
        entering = [self.trace.slots[value] for _, value in self.run_pass.entries if value in self.trace.slots]
        used = set(self.program.needed_for(entering)[1])
        found = [
            (names.get(id(const), f"input {index + 1}"), slot)
            for index, (const, slot) in enumerate(zip(self.traced.consts, self.program.inputs))
            if slot in used
            and slot.shape
            and slot.shape[:1] == entering[0].shape[:1]
            and slot.shape[0] >= 8
            and (id(const) in names or private.is_eager())
        ]
        content = {name: slot for name, slot in found if is_content(name.rpartition(".")[2])}
        return content if len(content) > 1 else {}

    def differentiate(self) -> tuple[Any, list[Any], Any, Callable]:
        """The loss function's result and its gradients; and the statistics as a vector, with what reads it."""
        program, traced = self.program, self.traced
        given = dict(zip(program.inputs, [*traced.consts, *traced.leaves]))
        weights = [slot for slot in program.inputs[len(traced.consts) :] if is_float(slot.aval)]
        nudged = {output: place for place, (kind, _, output) in self._outputs.items() if kind}
        wanted = [*self._inputs.values(), *(measured for _, measured, _ in self._outputs.values())]

        def loss(own: list[Any], nudges: list[Any]) -> tuple[Any, list[Any]]:
            by_slot = dict(zip(nudged, nudges))
            values = program.run(
                given | dict(zip(weights, own)),
                program.outputs + wanted,
                lambda s, v: v + by_slot[s] if s in by_slot else v,
                alone=False,
            )
            return values[0], values

        zeros = [jnp.zeros_like(value) for value in program.run(given, list(nudged), alone=False)]
        value, pull_back, values = jax.vjp(loss, [given[slot] for slot in weights], zeros, has_aux=True)
        own_gradients, returned = pull_back(jnp.ones_like(value))
        gradients = [
            dict(zip(weights, own_gradients)).get(slot, jnp.zeros(slot.shape))
            for slot in program.inputs[len(traced.consts) :]
        ]
        packet = self._measure(
            dict(zip(program.outputs + wanted, values)), gradients, dict(zip(nudged.values(), returned))
        )
        for name, slot in self._content.items():
            shuffled = given | {slot: jnp.roll(given[slot], slot.shape[0] // 2, 0)}
            packet.entries[name, "input_costs"] = program.run(shuffled, program.outputs[:1], alone=False)[0] - value
        vector, unpack = packet.pack(
            lambda parts: jnp.concatenate([everywhere(part).astype(jnp.float32).reshape(-1) for part in parts])
        )
        return traced.rebuild(values[: len(program.outputs)]), gradients, vector, unpack

    def _measure(self, values: dict[Slot, Any], gradients: list[Any], returned: dict[int, Any]) -> Packet:
        packet = Packet()
        packet.entries["loss", None] = values[self.program.outputs[0]]
        axes = tuple(private.named_axes())
        for index, place in self.places.items():
            weight, gradient = (
                self.traced.leaves[index],
                jax.lax.pmean(gradients[index], axes) if axes else gradients[index],
            )
            packet.add(
                place,
                [
                    ("weight_sq", _squares(weight)),
                    ("gradient_sq", _squares(gradient)),
                    ("block", block_of(everywhere(weight))),
                ],
            )
        for place, slot in self._inputs.items():
            rows = rows_of(everywhere(values[slot]), None)
            packet.add(place, [("input_sq", _squares(rows)), ("input_count", rows.size)])
        for place, (kind, slot, _) in self._outputs.items():
            output, name = everywhere(values[slot]).astype(jnp.float32), self.run.layers[place].name
            if kind:
                packet.add(place, statistics.activation_statistics(kind, rows_of(output), deep=True))
                packet.entries["gradient_by_channel", place] = (rows_of(everywhere(returned[place])) != 0).sum(0)
            if groups := self.run.config.groups.get(name):
                packet.add("similarity", statistics.group_statistics(name, rows_of(output, None), groups))
        return packet


def _squares(array: Any) -> Any:
    return jnp.sum(jnp.square(array.astype(jnp.float32)))
