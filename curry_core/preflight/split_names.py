"""Where the source's own names say that the training data is scored in the held-out data's place."""

import ast
import re
from collections.abc import Iterator

from curry_core.preflight.passes import HELD_OUT_WORDS, SCORING_WORDS, TRAINING_WORDS
from curry_core.source import Location
from curry_core.syntax import callee, names_in, scopes, words_in

_SCORES = frozenset({"loss", "losses", "acc", "accuracy", "score", "metric", "metrics", "error", "ppl", "perplexity"})


def scores_training_data() -> Iterator[tuple[Location, str, str]]:
    """The line, the training data's name, and the name of its held-out counterpart."""
    named = [node for scope in scopes() for node in scope.nodes if isinstance(node, ast.Name)]
    defined = {node.id for node in named if isinstance(node.ctx, ast.Store)}
    read = {node.id for node in named if isinstance(node.ctx, ast.Load)}
    for scope in scopes():
        for node in scope.nodes:
            if not (isinstance(node, ast.Assign | ast.Expr) and isinstance(node.value, ast.Call)):
                continue
            result = words_in(ast.unparse(node.targets[0])) if isinstance(node, ast.Assign) else set()
            given = names_in(node.value)
            if result & TRAINING_WORDS or any(words_in(name) & HELD_OUT_WORDS for name in given - {callee(node.value)}):
                continue
            claims = bool(result & HELD_OUT_WORDS and result & _SCORES)
            scores = (result & SCORING_WORDS and result & _SCORES) or words_in(callee(node.value)) & SCORING_WORDS
            for name in sorted(name for name in given if "train" in name and name != callee(node.value)):
                others = [re.sub("train(ing)?", word, name) for word in sorted(HELD_OUT_WORDS | {"eval"})]
                data = [other for other in others if other in defined and not words_in(other) & {*_SCORES, "step"}]
                unused = [other for other in data if other not in read]
                if ((claims and data) or (scores and unused and unused == data)) and not scope.has_alternative(node):
                    yield Location(scope.file, node.lineno), name, (unused or data)[0]
