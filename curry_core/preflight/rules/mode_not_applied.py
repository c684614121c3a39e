from collections.abc import Iterator

from curry_core.finding import Finding, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.rule import grouped, rule


@rule("mode-not-applied", under="assert_train_eval_mode_clean", explains=("dropout-in-eval",))
def mode_not_applied(facts: Facts) -> Iterator[Finding]:
    """`train()` or `eval()` does not leave the model in the mode asked for.

    A layer that stays in evaluation mode is frozen on purpose, and passes. One that stays in training
    mode after `eval()` does not.

    Bad: an override of `train` that never calls `super().train(mode)`; a dropout layer in a plain list

    Good: `def train(self, mode=True): super().train(mode); self.backbone.eval(); return self`
    """
    facts.need("modes")
    if facts.wrong_modes is None:
        raise Skip("this model has no train and eval modes")
    for mode, group in grouped(facts.wrong_modes, lambda entry: entry[0]).items():
        _, name, at = group[0]
        yield Finding(
            f"after {mode}(), {name} is still in {'training' if mode == 'eval' else 'evaluation'} mode",
            "pass the mode on to every layer, and register every layer with the model",
            at,
            name,
            (f"{len(group)} modules are in the wrong mode",) if len(group) > 1 else (),
        )
