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


class _ImportListener(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self.finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self.finding:
            return None
        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.discard(name)
        if spec is None or spec.loader is None or isinstance(spec.loader, type):
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            for listener in self.waiting.pop(module.__name__, ()):
                listener(module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


_listener = _ImportListener()


def when_imported(name: str, listener: Callable[[ModuleType], None]) -> None:
    """Call `listener` with a module: now if it is loaded, else right after its import."""
    if name in sys.modules:
        listener(sys.modules[name])
        return
    _listener.waiting.setdefault(name, []).append(listener)
    if _listener not in sys.meta_path:
        sys.meta_path.insert(0, _listener)
