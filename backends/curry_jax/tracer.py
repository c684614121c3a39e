"""Turns a program into the neutral op trace."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from curry_core.preflight.facts import Parameter
from curry_core.source import Location
from curry_core.trace import LOSSES, Kind, Op, Value, origin
from curry_jax import private
from curry_jax.arrays import is_float, triple
from curry_jax.op_kinds import BY_PRIMITIVE, Group, groups_of
from curry_jax.program import Program, Slot

_RELAYS = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.COPY)


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    values: dict[Slot, Value] = field(default_factory=dict)
    slots: dict[Value, Slot] = field(default_factory=dict)  # outside scans only: these can be read and edited
    groups: dict[Op, Group] = field(default_factory=dict)


class Tracer:
    """Analyses a program once; `trace` then gives fresh operations for each pass."""

    def __init__(self, program: Program, known_shapes: Collection[tuple] = ()) -> None:
        self.program = program
        self._groups: dict[Program, list[Group]] = {}
        self._known_shapes = known_shapes

    def trace(
        self,
        parameters: dict[Slot, Parameter],
        closed_over: dict[Slot, Parameter] | None = None,
        at: Location | None = None,
    ) -> Trace:
        """`closed_over` are the inputs that are the parameters again, read from an enclosing scope."""
        trace, inputs = Trace(), []
        fixed = self._fixed_weights(parameters)
        for slot in self.program.inputs:
            parameter = parameters.get(slot) or (closed_over or {}).get(slot)
            value = Value(triple(slot.aval), None, parameter, bool(parameter) or slot in fixed, bool(parameter))
            if parameter and slot not in parameters:
                use = next((g.stack[0] for g in self._groups_of(self.program) if slot in g.inputs and g.stack), None)
                whole = len(closed_over or ()) == len(parameters)
                trace.ops.append(Op(Kind.CUT, "closure", (value,), (whole and at) or use or at))
                value = trace.ops[-1].add_output(value.triple, False)
            inputs.append(value)
        self._add(self.program, inputs, trace)
        outer = {*self.program.inputs, *(slot for node in self.program.nodes for slot in node.outputs)}
        trace.slots = {value: slot for slot, value in trace.values.items() if slot in outer}
        return trace

    def _groups_of(self, program: Program) -> list[Group]:
        if program not in self._groups:
            self._groups[program] = groups_of(program)
        return self._groups[program]

    def _fixed_weights(self, parameters: dict[Slot, Parameter]) -> set[Slot]:
        """Inputs that are weights but aren't differentiated: a frozen layer's, a critic's or a target network's."""
        fixed = set()
        for node in self.program.nodes:
            if node.name in ("dot_general", "conv_general_dilated", "gather"):
                sources = [_source(slot) for slot in node.inputs[:2]]
                if any(source in parameters for source in sources):
                    continue
                callers = "".join(code.co_filename for code, _ in node.frames[:24])
                known = [source for source in sources if source.node is None and source.shape in self._known_shapes]
                if node.name == "gather":
                    fixed.update(
                        sources[:1] if any("Embed" in code.co_qualname for code, _ in node.frames[:24]) else known[:1]
                    )
                else:
                    fixed.add(
                        known[-1]
                        if known
                        else sources[0 if "equinox/nn" in callers and node.name == "dot_general" else 1]
                    )
        return {slot for slot in fixed if slot.node is None and is_float(slot.aval)}

    def _add(self, program: Program, inputs: Sequence[Value], trace: Trace) -> list[Value]:
        values = trace.values
        values.update(zip(program.inputs, inputs))
        learns = {slot for slot, value in zip(program.inputs, inputs) if value.learns}

        def read(slot: Slot) -> Value:
            if slot not in values:
                values[slot] = Value(triple(slot.aval), constant=True)
            return values[slot]

        for group in self._groups_of(program):
            for node in group.nodes:
                if BY_PRIMITIVE.get(node.name) is not Kind.CUT and not learns.isdisjoint(node.inputs):
                    learns.update(slot for slot in node.outputs if is_float(slot.aval))
            kind, operands = group.kind, list(map(read, group.inputs))
            at = group.stack[0] if group.stack else None
            if not group.function and (body := group.nodes[0].body):
                kind, operands = self._add_scan(body, group, list(map(read, group.nodes[0].inputs)), trace)
            elif kind in LOSSES:
                operands.sort(key=lambda value: (not value.learns, not value.weighted, -value.size))
            elif kind in (Kind.CONVOLUTION, Kind.NORM, Kind.BATCH_NORM, Kind.DROPOUT):
                operands.sort(
                    key=lambda value: (
                        origin(value).parameter is not None,
                        not value.is_float,
                        kind is not Kind.CONVOLUTION and -len(value.shape),
                    )
                )
            elif kind is Kind.INDEX:
                operands.sort(key=lambda value: not value.is_float)
                table = origin(operands[0], frozenset(_RELAYS))
                if table.weighted and table.producer is None and any(value.is_data for value in operands[1:]):
                    kind = Kind.EMBEDDING
            op = Op(kind, group.name, tuple(operands), at, attrs=dict(group.attrs))
            op.module = next((p.module for value in operands if (p := origin(value).parameter)), "")
            for slot in group.outputs:
                values[slot] = op.add_output(triple(slot.aval), slot in learns)
            trace.ops.append(op)
            trace.groups[op] = group
        return list(map(read, program.outputs))

    def _add_scan(self, body: Program, group: Group, operands: list[Value], trace: Trace) -> tuple[Kind, list[Value]]:
        """The body is traced once. Every result then counts as depending on all of the body's, as carries may."""
        carries = private.carries_of(group.nodes[0].eqn)
        any_learns = any(value.learns for value in operands)
        inner = []
        for index, (slot, value) in enumerate(zip(body.inputs, operands)):
            op = Op(
                Kind.OTHER if index in carries else Kind.INDEX,
                "scan",
                (value,),
                group.stack[0] if group.stack else None,
            )
            inner.append(
                op.add_output(
                    triple(slot.aval), value.learns or (index in carries and any_learns and is_float(slot.aval))
                )
            )
            inner[-1].constant = not inner[-1].weighted  # the scan itself stands for the model's input
            trace.ops.append(op)
        results = self._add(body, inner, trace)
        sequence = [value for value in operands[carries.stop :] if value.is_float and not origin(value).parameter]
        return (
            (Kind.RECURRENT, [max(sequence, key=lambda value: value.size), *results])
            if sequence and any_learns
            else (Kind.OTHER, results)
        )


def _source(slot: Slot) -> Slot:
    while slot.node and (BY_PRIMITIVE.get(slot.node.name) in _RELAYS or slot.node.name == "broadcast_in_dim"):
        slot = slot.node.inputs[0]
    return slot
