"""The two pluggy hooks. They hand over objects; nothing goes through pluggy per step."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from curry_core.backend import Arrays
    from curry_core.preflight.rule import Rule

hookspec = pluggy.HookspecMarker("curry")
hookimpl = pluggy.HookimplMarker("curry")


class Hooks:
    @hookspec
    def curry_backend(self) -> Arrays:  # type: ignore[empty-body]
        """Return a backend: see `curry_core.backend`."""

    @hookspec
    def curry_rules(self) -> Iterable[Rule]:  # type: ignore[empty-body]
        """Return further preflight rules."""


manager = pluggy.PluginManager("curry")
manager.add_hookspecs(Hooks)


@cache
def declared(group: str) -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group=group))


def _register(entry: EntryPoint) -> Any:
    name = f"{entry.group}:{entry.name}"
    if not manager.has_plugin(name):
        manager.register(entry.load(), name)
    return manager.get_plugin(name)


def backend_for(entry: EntryPoint) -> Arrays:
    return _register(entry).curry_backend()


def backends() -> list[Arrays]:
    """The backends whose framework is imported, and those registered by hand."""
    for entry in declared("curry.backends"):
        if entry.name in sys.modules:
            _register(entry)
    return manager.hook.curry_backend()


def backend_of(array: Any) -> Arrays | None:
    return next((backend for backend in backends() if backend.owns_array(array)), None)


def plugin_rules() -> list[Rule]:
    for entry in declared("curry.rules"):
        _register(entry)
    return [rule for rules in manager.hook.curry_rules() for rule in rules]
