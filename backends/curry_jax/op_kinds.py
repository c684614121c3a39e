"""Groups a program's equations into the calls that the user made, and names them in the neutral trace's terms."""

import math
import os
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

import numpy as np

from curry_core.source import Location, is_user_file
from curry_core.trace import Kind
from curry_jax.program import Node, Program, Slot

DROPOUT_OFF = "curry: dropout is off"

_FUNCTIONS = {
    Kind.CROSS_ENTROPY: "softmax_cross_entropy softmax_cross_entropy_with_integer_labels safe_softmax_cross_entropy",
    Kind.BCE_LOGITS: "sigmoid_binary_cross_entropy",
    Kind.KL: "kl_divergence kl_divergence_with_log_targets",
    Kind.REGRESSION: "squared_error l2_loss huber_loss log_cosh",
    Kind.DROPOUT: "Dropout.__call__",
    Kind.BATCH_NORM: "BatchNorm.__call__",
    Kind.NORM: "LayerNorm.__call__ RMSNorm.__call__ GroupNorm.__call__ InstanceNorm.__call__ standardize",
    Kind.SOFTMAX: "softmax",
    Kind.LOG_SOFTMAX: "log_softmax",
    Kind.LOGSUMEXP: "logsumexp",
    Kind.LOG_SIGMOID: "log_sigmoid",
    Kind.OTHER: "softplus logaddexp xlogy logpdf logpmf",
    Kind.RELU: "relu relu6",
    Kind.SMOOTH_RELU: "gelu silu leaky_relu elu mish",
    Kind.ONE_HOT: "one_hot",
    Kind.BERNOULLI: "bernoulli",
    Kind.PERMUTATION: "permutation",
    Kind.REDUCE: "mean var std norm",
}
_BY_FUNCTION = {name: kind for kind, names in _FUNCTIONS.items() for name in names.split()}
_PRIMITIVES = {
    Kind.ARITHMETIC: "add sub mul div select_n",
    Kind.COMPARE: "eq ne lt le gt ge",
    Kind.RESHAPE: "reshape squeeze expand_dims",
    Kind.TRANSPOSE: "transpose",
    Kind.COPY: "convert_element_type copy copy_p device_put name sharding_constraint pvary",
    Kind.JOIN: "concatenate stack",
    Kind.SIGMOID: "logistic",
    Kind.TANH: "tanh",
    Kind.LOG: "log",
    Kind.REDUCE: "reduce_sum",
    Kind.CUT: "stop_gradient round floor ceil sign argmax argmin",
    Kind.ROUTE: "top_k",
    Kind.CONSTANT: "iota",
}
BY_PRIMITIVE = {name: kind for kind, names in _PRIMITIVES.items() for name in names.split()}
_ANYWHERE_IN_CALL = {
    "dot_general": Kind.MATMUL,
    "conv_general_dilated": Kind.CONVOLUTION,
    "random_bits": Kind.RANDOM,
    **dict.fromkeys(("gather", "slice", "dynamic_slice", "split"), Kind.INDEX),
}
_SPELLED = {
    "select_n": "where",
    "logistic": "sigmoid",
    "reduce_sum": "sum",
    "dot_general": "matmul",
    "conv_general_dilated": "conv",
}
_JAX = os.path.join("jax", "_src", "")


@dataclass(eq=False)
class Group:
    site: tuple
    function: str | None
    stack: tuple[Location, ...]
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    kind: Kind = Kind.OTHER
    name: str = ""
    attrs: dict[str, Any] = field(default_factory=dict)


@cache
def _role(code: CodeType) -> str:
    file = code.co_filename
    if "curry_" in file and not is_user_file(file):
        return "curry"
    return "jax" if _JAX in file else "user" if is_user_file(file) else "library"


@cache
def _location(code: CodeType, instruction: int) -> Location:
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), None)
    return Location(code.co_filename, line or code.co_firstlineno)


def _call_of(node: Node) -> tuple[tuple, str | None]:
    """The stack outside the call that made an equation, and the call's name if it is a known function."""
    frames, function, edge = node.frames, None, None
    inner = node.eqn.params.get("call_jaxpr")
    for name in (*([inner.jaxpr.debug_info.func_name] if hasattr(inner, "jaxpr") else ()), *node.within[::-1]):
        function = name if name in _BY_FUNCTION else function
    for depth, (code, _) in enumerate(frames):
        role = _role(code)
        if edge is None and role in ("user", "library"):
            edge = depth
        if role == "user":
            break
        if role != "curry" and code.co_qualname in _BY_FUNCTION:
            function, edge = code.co_qualname, None if role == "jax" else depth + 1
    return tuple(frames[edge or 0 :][:12]), function


def groups_of(program: Program) -> list[Group]:
    groups: list[Group] = []
    made: set[Slot] = set()
    for node in program.nodes:
        site, function = _call_of(node)
        last = groups[-1] if groups else None
        # The same call made again, as `tree.map` makes it, begins with the same equation on other operands.
        again = (
            last
            and not function
            and node.name == last.nodes[0].name != "broadcast_in_dim"
            and made.isdisjoint(node.inputs)
        )
        if (
            not last
            or (site, function) != (last.site, last.function)
            or again
            or (not function and (node.body or last.nodes[-1].body))
        ):
            stack = tuple(_location(*frame) for frame in node.frames if _role(frame[0]) == "user")
            groups.append(Group(site, function, stack))
            made = set()
        groups[-1].nodes.append(node)
        groups[-1].inputs += [
            s for s in node.inputs if s not in made and s not in groups[-1].inputs and not _is_scalar_literal(s)
        ]
        made.update(node.outputs)
    used = {slot for group in groups for slot in group.inputs} | set(program.outputs)
    for group in groups:
        results = [slot for node in reversed(group.nodes) for slot in node.outputs]
        group.outputs = [slot for slot in results if slot in used] or results[:1]
        if group.function:
            group.outputs.sort(key=lambda slot: -math.prod(slot.shape))
        _classify(group)
    return groups


def _is_scalar_literal(slot: Slot) -> bool:
    return slot.literal is not None and not slot.shape


def _classify(group: Group) -> None:
    nodes, last = group.nodes, group.nodes[-1]
    names = [node.name for node in nodes]
    if group.function:
        group.kind, group.name = _BY_FUNCTION[group.function], group.function.removesuffix(".__call__")
        # Newer releases give softmax a derivative rule of its own, which wraps its equations.
        inner = [eqn for node in nodes for eqn in getattr(node.eqn.params.get("call_jaxpr"), "eqns", [node.eqn])]
        reduced = next(
            (e for e in inner if e.primitive.name in ("reduce_max", "reduce_sum") and e.params["axes"]), None
        )
        if reduced and group.kind in (Kind.SOFTMAX, Kind.LOG_SOFTMAX, Kind.LOGSUMEXP, Kind.CROSS_ENTROPY):
            group.attrs["axis"] = reduced.params["axes"][-1] - reduced.invars[0].aval.ndim
        if group.kind in (Kind.DROPOUT, Kind.BATCH_NORM):
            group.attrs["active"] = group.kind is Kind.DROPOUT or "reduce_sum" in names
        return
    name = next((name for name in _ANYWHERE_IN_CALL if name in names), last.name)
    group.kind, group.name = _ANYWHERE_IN_CALL.get(name) or BY_PRIMITIVE.get(name, Kind.OTHER), _SPELLED.get(name, name)
    if name == "name" and last.eqn.params["name"] == DROPOUT_OFF:
        group.kind, group.name = Kind.DROPOUT, "Dropout"
        group.attrs = {"active": False, "called_from": group.stack[1] if len(group.stack) > 1 else None}
    elif name == "max" and any(_is_scalar_literal(slot) and np.all(slot.literal == 0) for slot in last.inputs):
        group.kind, group.name = Kind.RELU, "relu"
    elif (
        name == "broadcast_in_dim"
        and len(nodes) == 1
        and math.prod(last.inputs[0].shape) == math.prod(last.outputs[0].shape)
    ):
        group.kind = Kind.RESHAPE
    elif name == "select_n" and len(last.inputs) == 3:
        filled = [bool(slot.node in nodes and slot.node and not slot.node.inputs[0].shape) for slot in last.inputs[1:]]
        group.attrs |= {"shows": filled[0]} if sum(filled) == 1 else {}
    elif name == "dot_general" and names.count(name) == 1:
        product = nodes[names.index(name)]
        group.attrs["contracts"] = {
            group.inputs.index(slot): axes[0] - len(slot.shape)
            for slot, axes in zip(product.inputs, product.eqn.params["dimension_numbers"][0])
            if slot in group.inputs and len(axes) == 1
        }
    elif "reduce_sum" in names and group.kind is not Kind.MATMUL:
        group.kind, group.name = Kind.REDUCE, "sum"
    if not group.inputs and group.kind is not Kind.RANDOM:
        group.kind = Kind.CONSTANT
