"""A rule: a pure function from facts to findings, whose docstring is its manual page."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from curry_core.finding import Finding, Severity
from curry_core.plugins import plugin_rules
from curry_core.preflight.facts import Facts, Parameter

Judge = Callable[[Facts], Iterable[Finding]]
Scope = Literal["model", "loop", "ranks"]


@dataclass(frozen=True)
class Rule:
    code: str
    judge: Judge
    severity: Severity
    scope: Scope  # a model's rules need no loop, and run in `run_preflight` too
    under: str | None  # the assert that it belongs to
    explains: tuple[str, ...]  # rules whose findings are only symptoms once this one has fired

    @property
    def page(self) -> str:
        return inspect.getdoc(self.judge) or self.code


def rule(
    code: str,
    severity: Severity = Severity.ERROR,
    *,
    scope: Scope = "model",
    under: str | None = None,
    explains: tuple[str, ...] = (),
) -> Callable[[Judge], Rule]:
    return lambda judge: Rule(code, judge, severity, scope, under, explains)


@cache
def built_in_rules() -> tuple[Rule, ...]:
    from curry_core.preflight import rules

    modules = (importlib.import_module(f"{rules.__name__}.{m.name}") for m in pkgutil.iter_modules(rules.__path__))
    return tuple(value for module in modules for value in vars(module).values() if isinstance(value, Rule))


def all_rules() -> list[Rule]:
    return [*built_in_rules(), *plugin_rules()]


def name_of(parameters: list[Parameter]) -> str:
    """A short name for some parameters: their modules, the first few of them."""
    modules = list(dict.fromkeys(parameter.module for parameter in parameters))
    return ", ".join(modules[:3]) + (f" and {len(modules) - 3} more" if len(modules) > 3 else "")


def grouped(items: Iterable, key: Callable) -> dict:
    groups: dict = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
