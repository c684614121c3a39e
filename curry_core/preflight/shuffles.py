"""Which orders the source puts its inputs and its labels in. The op trace doesn't see NumPy, nor JAX outside a loss."""

import ast
from collections.abc import Iterator

from curry_core.source import Location
from curry_core.syntax import Scope, callee, scopes, words_in

INPUT_WORDS = frozenset({"x", "xs", "inputs", "features", "images", "imgs", "data"})
LABEL_WORDS = frozenset({"y", "ys", "labels", "targets", "label", "target"})
_SHUFFLES = ("shuffle", "permutation", "randperm")
_ORDER_WORDS = frozenset({"len", "shape", "size", "idx", "indices", "index", "order", "perm", "num", "n"})


def shuffled_apart() -> Iterator[Location]:
    """Lines that reorder inputs or labels, in a function that holds both and doesn't give both that order."""
    for scope in scopes():
        uses = [(order, side, line) for order, array, line in _reorderings(scope) if (side := _side_of(array))]
        of_inputs, of_labels = ({order for order, side, _ in uses if side == own} for own in ("inputs", "labels"))
        held = {_side_of(node) for node in scope.nodes if isinstance(node, ast.Name | ast.Attribute)}
        alone = [(side, line) for order, side, line in uses if order not in of_inputs & of_labels]
        # On its own, `data` may be rows that hold their labels.
        certain = [line for side, line in alone if side == "labels" or of_labels or not _only_data(scope, line)]
        apart = not of_inputs & of_labels or len({side for side, _ in alone}) == 2
        if certain and held >= {"inputs", "labels"} and apart and not _reseeds(scope, certain):
            yield Location(scope.file, max(certain))


def _reorderings(scope: Scope) -> Iterator[tuple[object, ast.expr, int]]:
    """What stands for the order, the array that is put in it, and the line."""
    orders: dict[str, object] = {}
    for node in scope.nodes:
        if isinstance(node, ast.Assign | ast.For) and (order := _order_in(_source_of(node), orders)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if not _side_of(target) and not isinstance(target, ast.Tuple):
                orders[ast.unparse(target)] = order
        elif isinstance(node, ast.Subscript) and (order := _order_in(node.slice, orders)):
            yield order, node.value, node.lineno
        elif isinstance(node, ast.Call) and callee(node) in _SHUFFLES:
            arrays = [argument for argument in node.args if isinstance(argument, ast.Name | ast.Attribute)]
            yield from ((_identity(node), array, node.lineno) for array in arrays)
            orders |= {
                ast.unparse(array): node for array in arrays if callee(node) == "shuffle" and not _side_of(array)
            }


def _source_of(node: ast.Assign | ast.For) -> ast.expr:
    return node.value if isinstance(node, ast.Assign) else node.iter


def _identity(shuffle: ast.Call) -> object:
    """Shuffles that are given the same key draw the same order."""
    keyed = callee(shuffle) == "permutation" and len(shuffle.args) > 1
    return ast.unparse(shuffle.args[0]) if keyed else shuffle


def _order_in(expression: ast.expr, orders: dict[str, object]) -> object:
    for node in ast.walk(expression):
        if isinstance(node, ast.Call) and callee(node) in _SHUFFLES:
            return _identity(node)
        if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in orders:
            return orders[ast.unparse(node)]
    return None


def _side_of(array: ast.expr) -> str | None:
    said = words_in(ast.unparse(array).rpartition(".")[2])
    if said & _ORDER_WORDS or isinstance(array, ast.Tuple):
        return None
    return "labels" if said & LABEL_WORDS else "inputs" if said & INPUT_WORDS else None


def _only_data(scope: Scope, line: int) -> bool:
    return words_in(Location(scope.file, line).text) & INPUT_WORDS == {"data"}


def _reseeds(scope: Scope, lines: list[int]) -> bool:
    """Seeding again between two shuffles repeats the order."""
    again = ("seed", "manual_seed", "set_state", "setstate", "RandomState", "default_rng", "Random")
    return any(callee(call) in again and min(lines) < call.lineno <= max(lines) for call in scope.calls)
