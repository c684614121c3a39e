from collections.abc import Iterator

from curry_core.finding import Finding, Severity, Skip
from curry_core.preflight.facts import Facts
from curry_core.preflight.passes import Pass
from curry_core.preflight.rule import grouped, rule
from curry_core.source import Location
from curry_core.syntax import loops_around, methods_called, scope_at, search
from curry_core.trace import Kind, Op, parameters_of, upstream


@rule("training-in-eval-mode", scope="loop")
def training_in_eval_mode(facts: Facts) -> Iterator[Finding]:
    """The model trains with its dropout off, or its batch normalisation in evaluation mode.

    Usually validation switched the mode and nothing switched it back. A frozen part that stays in evaluation
    mode is correct. A model that never was in training mode is a warning.

    Bad: `model.train()` once, before the loop over epochs

    Good: `model.train()` at the start of every epoch
    """
    facts.need_steps(1)
    runs = facts.training()
    ever_active = {(op.at, op.module) for run in runs for op in _modal(run) if op.attrs["active"]}
    findings = list(_findings(facts, runs, ever_active))
    yield from findings
    switches = runs[-1].training and ever_active and next(search(r"\.eval\(\)"), None)
    if switches and not (findings or facts.finished or _validated(facts) or _loop_to_read(runs[-1], facts)):
        raise Skip("no step after a validation was reached; raise --steps until the script validates")


def _findings(facts: Facts, runs: list[Pass], ever_active: set[tuple]) -> Iterator[Finding]:
    for same in grouped(runs, lambda run: run.loss_at).values():
        last = same[-1]
        ops = _modal(last)
        if last.training and ops and not facts.finished and (at := _never_switched_back(last, facts)):
            yield Finding(
                "the loop switches to evaluation mode here, and nothing in it switches back",
                f"{facts.words['to_train']} at the start of every epoch",
                at,
                evidence=("read from the source: the check ended before this line ran",),
                severity=Severity.WARNING,
            )
        if last.training or not ops or any(op.attrs["active"] for op in ops):
            continue
        if any(op.attrs["active"] for run in same for op in _modal(run)):
            yield Finding(
                "training goes on in evaluation mode: dropout and batch statistics are off",
                f"{facts.words['to_train']} again after each validation",
                last.mode_set_at or last.at,
                evidence=(f"step {last.step + 1} runs in evaluation mode, at {last.at}",),
            )
            continue
        for op in ops:
            idle = op.kind is Kind.DROPOUT or (last.training is False and not facts.loaded)
            if (
                idle
                and (op.at, op.module) not in ever_active
                and any(p.moved for p in parameters_of(upstream(op.inputs)))
            ):
                yield Finding(
                    f"{'dropout' if op.kind is Kind.DROPOUT else 'batch normalisation'} is off during training",
                    f"{facts.words['to_train']} for the training step",
                    last.mode_set_at or op.attrs.get("called_from") or last.at,
                    op.module or None,
                    severity=Severity.WARNING,
                )
                break


def _validated(facts: Facts) -> bool:
    return any(not run.loss and 0 < run.step < facts.steps and run.is_validation for run in facts.passes)


def _loop_to_read(run: Pass, facts: Facts) -> tuple[Location, range] | None:
    """The outermost loop that trains one model. With several, the source doesn't tell which one is switched."""
    built = [optimizer.at for optimizer in facts.optimizers if optimizer.at]
    loops = []
    for at in run.stack:
        spans = [range(loop.lineno, (loop.end_lineno or 0) + 1) for loop in loops_around(at)]
        own = [place.line for place in built if scope_at(place) is scope_at(at)]
        loops += [(at, lines) for lines in spans if not any(line in lines for line in own)][:1]
        if own:
            break  # a loop further out starts on a new model each time
    return loops[-1] if loops and len({p.model for p in facts.parameters if p.in_model}) <= 1 else None


def _never_switched_back(run: Pass, facts: Facts) -> Location | None:
    if _validated(facts) or not (loop := _loop_to_read(run, facts)):
        return None
    called = methods_called(*loop)
    return None if "train" in called else called.get("eval")


def _modal(run: Pass) -> list[Op]:
    return [op for op in run.needed if op.kind in (Kind.DROPOUT, Kind.BATCH_NORM) and any(v.learns for v in op.inputs)]
