"""A jaxpr as a flat list of equations, which can be run again in part, or with its values edited."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import jax
import numpy as np

from curry_core.source import is_user_file
from curry_jax import private

_INLINED = {"jit": "jaxpr", "pjit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_SILENT = frozenset({"curry_emit", "debug_callback", "debug_print"})
_ACROSS_DEVICES = frozenset(
    {"psum", "psum2", "psum_invariant", "pmax", "pmin", "pvary", "pbroadcast", "sharding_constraint"}
)


@dataclass(eq=False)
class Slot:
    aval: Any
    literal: Any = None
    node: "Node | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))


@dataclass(eq=False)
class Node:
    eqn: Any
    inputs: list[Slot]
    frames: list[tuple[CodeType, int]]
    within: tuple[str, ...]  # the library's jitted functions that it was inlined from
    outputs: list[Slot] = field(default_factory=list)
    body: "Program | None" = None  # of a scan

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


class Program:
    def __init__(self, jaxpr: Any, frames: list | None = None) -> None:
        """Its inputs are the jaxpr's constants, then its arguments."""
        self.nodes: list[Node] = []
        self.inputs = [Slot(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
        self.outputs = self._inline(jaxpr, self.inputs, frames, ())

    def _inline(self, jaxpr: Any, inputs: list[Slot], frames: list | None, within: tuple[str, ...]) -> list[Slot]:
        slots = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs))

        def read(atom: Any) -> Slot:
            return Slot(atom.aval, atom.val) if isinstance(atom, private.Literal) else slots[atom]

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, list(map(read, eqn.invars))
            if name in _SILENT:
                continue
            own = frames or private.frames_of(eqn)
            if name in _INLINED:
                closed = eqn.params[_INLINED[name]]
                inner = getattr(closed, "jaxpr", closed)
                constants = [
                    Slot(var.aval, value) for var, value in zip(inner.constvars, getattr(closed, "consts", ()))
                ]
                # A library's jitted function is traced once, so its equations remember only its first caller.
                shared = "name" in eqn.params and not _is_users(inner)
                results = self._inline(
                    inner,
                    constants + operands,
                    own if shared else frames,
                    (*within, eqn.params["name"]) if shared else within,
                )
            else:
                node = Node(eqn, operands, own, within)
                node.outputs = results = [Slot(var.aval, None, node) for var in eqn.outvars]
                if name == "scan" and not eqn.params["jaxpr"].consts:
                    node.body = Program(eqn.params["jaxpr"].jaxpr, frames)
                self.nodes.append(node)
            slots.update(zip(eqn.outvars, results))
        return list(map(read, jaxpr.outvars))

    def needed_for(self, wanted: Iterable[Slot]) -> tuple[list[Node], list[Slot]]:
        """The equations and the inputs that some values depend on."""
        needed, nodes = set(wanted), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1], [slot for slot in self.inputs if slot in needed]

    def run(
        self,
        given: Mapping[Slot, Any],
        wanted: Sequence[Slot],
        edit: Callable[[Slot, Any], Any] | None = None,
        alone: bool = True,
    ) -> list[Any]:
        """With `alone`, run as a single device would, outside the mesh that it was traced in."""
        known = {slot: edit(slot, value) if edit else value for slot, value in given.items()}
        for node in self.needed_for(wanted)[0]:
            operands = [known.get(slot, slot.literal) for slot in node.inputs]
            by_position = any(isinstance(axis, int) for axis in node.eqn.params.get("axes") or ())  # as under vmap
            if alone and node.name in _ACROSS_DEVICES and not by_position:
                results = operands
            elif alone and node.name == "axis_index":
                results = [np.int32(0)]
            else:
                results = private.bind(node.eqn, operands, alone)
            known.update((slot, edit(slot, value) if edit else value) for slot, value in zip(node.outputs, results))
        return [known.get(slot, slot.literal) for slot in wanted]


def _is_users(jaxpr: Any) -> bool:
    place = jaxpr.debug_info.func_src_info.partition(" at ")[2].rpartition(":")[0]
    is_wrapper = "nnx" in place or "equinox" in place  # their transforms wrap the user's function
    return is_wrapper or not place or place.startswith("<") or is_user_file(place)


def quickly_compiled(function: Callable) -> Callable:
    """curry's own programs run once or a few times: compiling them costs more than running them."""
    jit = getattr(jax.jit, "__wrapped__", jax.jit)
    on_cpu = jax.default_backend() == "cpu"
    return jit(function, compiler_options={"xla_backend_optimization_level": 0} if on_cpu else None)
