"""Start-up in the script's process. NumPy must not load here: the script may still set its thread counts."""

import json
import os
import signal
import sys
import threading
import time
from functools import cache, partial
from types import ModuleType
from typing import Any

from curry_core.patching import when_imported

ENVIRONMENT_KEY = "CURRY_RUN"


@cache
def settings() -> dict[str, Any]:
    return json.loads(os.environ[ENVIRONMENT_KEY])


def start() -> None:
    if ENVIRONMENT_KEY not in os.environ:
        return
    for framework in settings()["frameworks"]:
        when_imported(framework, partial(_attach, framework))
    if settings()["command"] == "check":
        from curry_core.script import sandbox

        sandbox.install(settings()["folder"], lambda reason: _observation().finish(reason))
        when_imported("sklearn", lambda _: _observation().watch_fits())
        for module, name in settings()["extensions"].items():
            when_imported(module, partial(_extend, name))
        if hasattr(signal, "SIGKILL"):
            threading.Thread(target=_die_with_curry, daemon=True).start()


def _observation() -> Any:
    from curry_core.script.observation import current

    return current()


def _extend(name: str, _: ModuleType) -> None:
    with _observation().facts.measuring("shapes"):
        __import__(name, fromlist=["observe"]).observe(_observation())


def _attach(framework: str, _: ModuleType) -> None:
    try:
        from curry_core.plugins import backend_for, declared

        backend = backend_for(next(entry for entry in declared("curry.backends") if entry.name == framework))
        if settings()["command"] == "check":
            _observation().attach(backend)
        else:
            from curry_core.script.watching import attach

            attach(backend)
    except Exception as error:
        print(f"curry: cannot follow {framework}, so the script runs unobserved: {error!r}", file=sys.stderr)


def _die_with_curry() -> None:
    """If curry itself is killed, nothing else would end a dry run."""
    try:
        while True:
            time.sleep(1)
            os.kill(settings()["parent"], 0)
    except OSError:
        os.kill(os.getpid(), signal.SIGKILL)
