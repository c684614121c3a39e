import math
import re
from collections.abc import Iterator

from curry_core.finding import Finding, Severity
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import rule
from curry_core.syntax import statement_text
from curry_core.trace import Kind, Op, consumers, origin

Shape = tuple[int, ...]
_PRODUCTS = (Kind.MATMUL, Kind.ATTENTION)


@rule("reshape-swaps-axes", Severity.WARNING, explains=("sees-future",))
def reshape_swaps_axes(facts: Facts) -> Iterator[Finding]:
    """A reshape puts axes in another order, which only a transpose can do.

    The shape comes out right, and the values land in the wrong places. Splitting or merging neighbouring axes
    is correct.

    Bad: `q.view(batch, heads, time, size)`

    Good: `q.view(batch, time, heads, size).transpose(1, 2)`
    """
    for run in facts.distinct_training():
        users = consumers(run.needed)
        for op in run.needed:
            if op.kind is Kind.RESHAPE and op.inputs and _swaps(op, users.get(op.outputs[0], [])):
                yield Finding(
                    f"this turns {op.inputs[0].shape} into {op.outputs[0].shape}, which scrambles the values",
                    f"move axes with {facts.words['transpose']}, and reshape only to split or merge neighbours",
                    op.at,
                    op.module or None,
                    severity=Severity.ERROR if any(other.reads_its_targets for other in facts.passes) else None,
                )
                return


def _swaps(op: Op, users: list[Op]) -> bool:
    before, after = _changed_part(op.inputs[0].shape, op.outputs[0].shape)
    if min(len(before), len(after)) < 2 or origin(op.inputs[0]).parameter or op.inputs[0].constant:
        return False
    call = re.search(r"\b(view|reshape)\((.*)", statement_text(op.at))
    if not call or op.attrs.get("in_library"):
        return False
    made = op.maker_of_input
    if sorted(before) == sorted(after):
        # Folding time into channels can give the same sizes, and relative attention shears a padded matrix on purpose.
        folds = len(before) == 2 and not max(before) % min(before) and re.search(rf"\b{after[1]}\)", call[2])
        by_convolution = any(other and other.kind is Kind.CONVOLUTION for other in (made, *users))
        computed = re.search(r"\*|//|\+ 1", call[2]) or (folds and not by_convolution)
        return not computed and not (made and (made.kind is Kind.JOIN or made.name == "pad"))
    if len(before) == 2 and len(after) == 3 and before[0] == after[1]:
        return any(user.kind in _PRODUCTS for user in users)
    direct = origin(op.inputs[0], frozenset({Kind.COPY})).producer
    return len(before) == 3 and len(after) == 2 and before[1] == after[0] and bool(direct and direct.kind in _PRODUCTS)


def _changed_part(before: Shape, after: Shape) -> tuple[Shape, Shape]:
    """Both shapes, less the axes at either end that stay as they are, or are only merged or split."""
    for _ in range(2):
        before, after = (tuple(size for size in shape[::-1] if size > 1) for shape in (before, after))
        while before and after and (count := _next_part(before, after)):
            before, after = before[count[0] :], after[count[1] :]
    return before, after


def _next_part(before: Shape, after: Shape) -> tuple[int, int] | None:
    counts = [(1, n) for n in range(1, len(after) + 1)] + [(n, 1) for n in range(2, len(before) + 1)]
    return next(((a, b) for a, b in counts if math.prod(before[:a]) == math.prod(after[:b])), None)
