"""The batches that `check_shapes` tries, and what their outcomes mean."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from curry_core.backend import Prober, Surveyor
from curry_core.config import CRASH_CODES
from curry_core.finding import Check, Finding, Report, Severity, Skip
from curry_core.handoff.crash import Crash
from curry_core.handoff.spec import parse_shape
from curry_core.handoff.survey import diagnose_crash
from curry_core.handoff.triple import Triple, dtype_name, triple_of
from curry_core.nested import is_array
from curry_core.plugins import backends
from curry_core.preflight.facts import brief
from curry_core.source import user_line
from curry_core.syntax import search

BATCHES = (6, 1, 5, 0)
LENGTHS = (16, 7, 32)


def _declared(spec: Any, sizes: dict[str, tuple[int, ...]]) -> Triple:
    """A triple whose shape has names and numbers."""
    if is_array(spec) and not isinstance(spec, Triple):
        shape, dtype, device = triple_of(spec)
        named: list[Any] = ["batch", *shape[1:]] if shape else []
        if len(shape) == 2 and "int" in dtype and shape[1] > 2:  # tokens
            named[1] = f"length{shape[1]}"
            sizes.setdefault(named[1], (shape[1], shape[1] - 1, shape[1] // 2))
        return Triple(tuple(named), dtype, device)
    shape, dtype, device = spec if isinstance(spec, Triple) else (spec, "float32", None)
    axes = parse_shape(shape)
    if not all(axis.size is not None or (axis.name and not axis.variadic) for axis in axes):
        raise ValueError(f"each axis of an input needs a size or a name: {shape!r}")
    return Triple(tuple(axis.name or axis.size for axis in axes), dtype_name(dtype), device and str(device))  # type: ignore[misc, arg-type]


def _cases(inputs: Any, sizes: dict[str, tuple[int, ...]]) -> dict[str, dict[Any, Triple]]:
    is_shape = type(inputs) is tuple and all(
        isinstance(i, int) or (isinstance(i, str) and " " not in i) for i in inputs
    )
    several = type(inputs) in (tuple, list) and not is_shape
    specs = inputs if isinstance(inputs, Mapping) else dict(enumerate(inputs if several else [inputs]))
    declared = {key: _declared(spec, sizes) for key, spec in specs.items()}
    names: list[Any] = list(
        dict.fromkeys(axis for triple in declared.values() for axis in triple.shape if isinstance(axis, str))
    )
    tried = {name: sizes.get(name, LENGTHS if index else BATCHES) for index, name in enumerate(names)}
    usual = {name: lengths[0] for name, lengths in tried.items()}
    bindings = [usual, *(usual | {name: length} for name, lengths in tried.items() for length in lengths[1:])]
    return {
        ", ".join(f"{name}={size}" for name, size in binding.items()) or "the given shapes": {
            key: triple._replace(shape=tuple(binding.get(axis, axis) for axis in triple.shape))
            for key, triple in declared.items()
        }
        for binding in bindings
    }


def _owner(build_model: Callable[[], Any]) -> Surveyor:
    surveyors = [backend for backend in backends() if isinstance(backend, Surveyor)]
    if len(surveyors) == 1:
        return surveyors[0]
    built: list[Any] = []
    build: Callable[[], Any] = lambda: built.append(build_model())  # noqa: E731
    for surveyor in surveyors:
        build = partial(surveyor.without_weights, build)
    build()
    for surveyor in surveyors:
        if isinstance(surveyor, Prober) and surveyor.owns_model(built[0]):
            return surveyor
    raise TypeError(f"no backend traces a {type(built[0]).__name__}; import its framework first")


def try_shapes(build_model: Callable[[], Any], inputs: Any, sizes: dict[str, tuple[int, ...]]) -> Report:
    cases = _cases(inputs, sizes)
    report, usual = Report(), None
    outcomes = _owner(build_model).trace_shapes(build_model, list(cases.values()))
    for (label, case), outcome in zip(cases.items(), outcomes):
        if isinstance(outcome, Skip):
            report.checks.append(Check(label, "skipped", str(outcome)))
            continue
        finding = _judge(outcome, usual)
        usual = usual or (None if finding else outcome)
        is_empty = any(0 in triple.shape for triple in case.values())
        report.checks.append(Check(label, "failed" if finding else "passed"))
        if finding and not any(other.at == finding.at for other in report.findings):
            # Most models can't take an empty batch, and batch normalisation can't train on one sample.
            expected = is_empty or "more than 1 value per channel" in "".join(finding.evidence)
            severity = Severity.WARNING if expected else Severity.ERROR
            report.findings.append(replace(finding, evidence=(f"with {label}", *finding.evidence), severity=severity))
    return report


def _judge(outcome: Any, usual: list[Triple] | None) -> Finding | None:
    if isinstance(outcome, Crash):
        return diagnose_crash(outcome.error, outcome, [])
    if isinstance(outcome, Exception):
        fallback = Finding("the model fails", "see the error", user_line(), None, (brief(outcome),), CRASH_CODES[0])
        return diagnose_crash(outcome, None, []) or fallback
    for now, then in zip(outcome, usual or ()):
        if len(now.shape) != len(then.shape):
            message = f"the output has shape {now.shape}, where the usual batch gives {then.shape}"
            return Finding(
                message,
                "name the axis that squeeze should drop",
                next(search(r"squeeze\(\)"), user_line()),
                code=CRASH_CODES[0],
                detail="H1",
            )
    return None
