"""The eight asserts and `run_preflight`: one probe of the model, judged by the same rules as `curry check`."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from curry_core.backend import Prober
from curry_core.config import load_config, refuse_unknown
from curry_core.finding import Check, Finding, Report, Severity, Skip
from curry_core.handoff.walk import explain
from curry_core.plugins import backends
from curry_core.preflight.facts import Area, Facts, brief
from curry_core.preflight.fitting import refitted
from curry_core.preflight.pipelines import keep_random_state, read_split
from curry_core.preflight.rule import all_rules
from curry_core.preflight.runner import judge
from curry_core.preflight.setup import Setup, make_batch
from curry_core.source import user_line

# In the order that they run, with what each needs measured.
ASSERTS = {
    "assert_zero_grad_idempotent": {"zero_grad"},
    "assert_train_eval_mode_clean": {"modes"},
    "assert_input_shape_contract": {"shapes", "gradients"},
    "assert_init_loss_is_reasonable": {"gradients"},
    "assert_grad_flows_to_inputs": {"gradients"},
    "assert_no_leak_in_data_pipeline": set(),
    "assert_dropout_off_in_eval": {"dropout"},
    "assert_optimizer_groups_cover_all_params": {"gradients", "optimizer"},
}
MAIN_RULES = ("output-shape", "initial-loss", "gradient-cut", "train-validation-overlap", "optimizer-misses-parameter")
OVERFIT = "assert_overfits_single_batch"
OVERFIT_CODE = "cannot-overfit"
MODEL_AREAS: tuple[Area, ...] = ("trace", "loop", "parameters", "modes", "shapes", "influence")
SECONDS_A_SPLIT = 3.0


class PreflightError(AssertionError):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
        self.code, self.message, self.remediation = finding.code, finding.message, finding.remediation
        self.where, self.file, self.line = finding.where, finding.file, finding.line

    def __str__(self) -> str:
        place = f" ({self.finding.at})" if self.finding.at else ""
        return "\n  ".join([f"[{self.code}] {self.message}{place}", *self.finding.evidence, f"fix: {self.remediation}"])


class PreflightSkipped(UserWarning):
    """An assert could not look."""


class PreflightWarning(UserWarning):
    """An assert found a likely fault, which doesn't block."""


def preflight(
    names: str | Iterable[str],
    model: Any = None,
    optimizer: Any = None,
    loss_fn: Callable | None = None,
    dummy_batch: Any = None,
    *,
    train_pipeline: Any = None,
    val_pipeline: Any = None,
    objective: Callable | None = None,
    params: Any = None,
    output_shape: str | tuple | None = None,
    consume: bool = False,
    steps: int = 200,
    contracts: Callable[[Any, Facts], Any] | None = None,
) -> tuple[Report, list[Check]]:
    """The report, and how each assert ended. `contracts` gives a context that enforces the model's annotations."""
    everything = names == "all"
    chosen = list(ASSERTS) if everything else [names] if isinstance(names, str) else list(names)
    chosen = [name if name.startswith("assert_") else f"assert_{name}" for name in chosen]
    refuse_unknown(chosen, [*ASSERTS, OVERFIT], "assert")
    wanted = {need for name in chosen for need in ASSERTS.get(name, ())} | ({"influence"} if everything else set())
    optimizers = list(optimizer) if type(optimizer) in (list, tuple) else [optimizer] * (optimizer is not None)
    facts = Facts(declared_shape=output_shape)
    prober = next((b for b in backends() if isinstance(b, Prober) and b.owns_model(model)), None)
    report = Report()
    with keep_random_state(dummy_batch):
        setup = Setup(model, optimizers, make_batch(dummy_batch, model), loss_fn, objective, params, frozenset(wanted))
        if prober is None:
            reason = (
                "there is no model; pass model=" if model is None else f"no backend probes a {type(model).__name__}"
            )
            facts.lose(Skip(reason), *MODEL_AREAS)
        elif wanted:
            with facts.measuring(*MODEL_AREAS), _without_collections():
                if contracts and "shapes" in wanted:
                    setup.enforcing = lambda: contracts(model, facts)
                prober.probe(setup, facts)
        if "assert_no_leak_in_data_pipeline" in chosen and train_pipeline is not None and val_pipeline is not None:
            with facts.measuring("data"):
                _read_data(facts, train_pipeline, val_pipeline, consume)
        order = {name: i for i, name in enumerate(ASSERTS)}
        rules = [r for r in all_rules() if r.scope == "model" and (everything or r.under in chosen)]
        rules.sort(key=lambda rule: order.get(rule.under or "", len(order)))
        report = judge(facts, rules, load_config())
        if facts.error and not facts.broken_contracts:
            failed = Finding(
                f"the trial batch fails with {facts.error}", "correct the model, the loss or the batch", user_line()
            )
            finding = (
                explain(facts.crash) if facts.crash else replace(failed, code="batch-fails", severity=Severity.ERROR)
            )
            report.findings = [finding, *(f for f in report.findings if f.code != "output-shape")]
        if OVERFIT in chosen:
            _overfit(prober, setup, steps, report)
    under = {rule.code: rule.under for rule in rules} | {OVERFIT_CODE: OVERFIT}
    ends = [_end_of(name, [check for check in report.checks if under[check.name] == name]) for name in chosen]
    return report, ends


@contextmanager
def _without_collections() -> Iterator[None]:
    """A trace is many small objects that all stay alive, and each collection would walk the framework's own too."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _read_data(facts: Facts, train: Any, validation: Any, consume: bool) -> None:
    splits = [read_split(pipeline, SECONDS_A_SPLIT, consume) for pipeline in (train, validation)]
    if not all(split.digests for split in splits):
        raise Skip("a pipeline gave no samples")
    splits[1].at = user_line()
    facts.splits.append((splits[0], splits[1]))
    facts.fits += [replace(fit, at=splits[1].at) for fit in refitted(train, validation)]


def _end_of(name: str, checks: list[Check]) -> Check:
    if any(check.status == "failed" for check in checks):
        return Check(name, "failed")
    # An assert has passed only if the rule that it is named for has looked.
    main = [check for check in checks if check.name in MAIN_RULES] or checks
    if not main:
        return Check(name, "skipped", "its rules are switched off in [tool.curry]")
    return Check(name, main[0].status, main[0].reason)


def _overfit(prober: Prober | None, setup: Setup, steps: int, report: Report) -> None:
    try:
        if prober is None or not setup.optimizers:
            raise Skip("it needs a model and an optimizer")
        losses = prober.overfit(setup, steps)
        if not losses[0] > 0:
            raise Skip(f"the first loss is {losses[0]:.3g}, so a tenth of it means nothing")
    except Exception as error:
        report.checks.append(Check(OVERFIT_CODE, "skipped", str(error) if isinstance(error, Skip) else brief(error)))
        return
    learned = min(losses) <= losses[0] / 10
    report.checks.append(Check(OVERFIT_CODE, "passed" if learned else "failed"))
    if not learned:
        message = f"{steps} steps on one batch take the loss only from {losses[0]:.3g} to {min(losses):.3g}"
        fix = "check the learning rate, and that the labels belong to the inputs"
        report.findings.append(Finding(message, fix, user_line(), code=OVERFIT_CODE, severity=Severity.ERROR))


def raise_first(report: Report, ends: list[Check]) -> None:
    for finding in report.of(Severity.WARNING):
        warnings.warn(str(PreflightError(finding)), PreflightWarning, stacklevel=3)
    for finding in report.of(Severity.ERROR):
        raise PreflightError(finding)
    for end in ends:
        if end.status == "skipped":
            warnings.warn(f"{end.name} did not look: {end.reason}", PreflightSkipped, stacklevel=3)
