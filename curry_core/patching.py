"""Wrapping other libraries' functions, now or once they are imported, so that it can be undone."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """Replacements that last until `close`."""

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)
        if original is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def around(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """Send calls of `owner.name` to `handler(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        self.set(owner, name, wrapper)

    def after(self, owner: Any, name: str, listener: Callable[..., Any]) -> None:
        """Call `listener` with the same arguments once `owner.name` has returned."""

        def handler(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            listener(*args, **kwargs)
            return result

        self.around(owner, name, handler)


_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class _TellingSpec(ModuleSpec):
    """The import system marks a module's spec when the module has run, even one whose import began before we came."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            for listener in _waiting.pop(self.name, ()):
                listener(sys.modules[self.name])


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = (
            next(filter(None, (finder.find_spec(name, path) for finder in others)), None) if name in _waiting else None
        )
        if type(spec) is ModuleSpec:
            spec.__class__ = _TellingSpec
        return spec


_finder = _Finder()


def when_imported(name: str, listener: Callable[[ModuleType], None]) -> None:
    """Call `listener` with a module: now if it is loaded, else right after its import."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        spec.__class__ = _TellingSpec
    elif sys.modules.get(name) is not None:
        return listener(sys.modules[name])
    _waiting.setdefault(name, []).append(listener)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
