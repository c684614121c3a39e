"""Starting a script with curry's bootstrap in its environment, and ending everything that it started."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from curry_core.config import Config
from curry_core.plugins import declared
from curry_core.script import boot
from curry_train.cli.output import Refusal


def command_line(script: tuple[str, ...]) -> list[str]:
    first = script[0]
    if first == "-m" or first.endswith(".py") or (os.path.isfile(first) and not os.access(first, os.X_OK)):
        if first != "-m" and not os.path.exists(first):
            raise Refusal(f"there is no file {first}")
        return [sys.executable, *script]
    if first.startswith("-"):
        raise Refusal(f"no such option: {first}")
    # A launcher beside this Python comes first: it is the one that can import curry.
    program = shutil.which(first, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]))
    if program is None:
        raise Refusal(f"{first} is neither a script nor a program")
    return [program, *script[1:]]


class Launch:
    def __init__(
        self, script: tuple[str, ...], config: Config, environment: dict[str, str], stdout: Any, **settings: Any
    ) -> None:
        settings |= {"id": uuid.uuid4().hex, "parent": os.getpid(), "config": asdict(config)}
        settings["frameworks"] = [entry.name for entry in declared("curry.backends")]
        self.name, self._mark = settings["id"], json.dumps(settings)
        path = os.pathsep.join(filter(None, [str(Path(boot.__file__).with_name("site")), os.environ.get("PYTHONPATH")]))
        environment = os.environ | environment | {boot.ENVIRONMENT_KEY: self._mark, "PYTHONPATH": path}
        self.process = subprocess.Popen(command_line(script), env=environment, stdout=stdout)

    @property
    def has_terminal(self) -> bool:
        return any(os.isatty(descriptor) for descriptor in (0, 1, 2))

    def kill_all(self) -> None:
        """By the mark in their environment, so that orphans and processes in sessions of their own are found too."""
        own = psutil.Process()
        marked = own.children(recursive=True)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    process.create_time() >= own.create_time()
                    and process.environ().get(boot.ENVIRONMENT_KEY) == self._mark
                ):
                    marked.append(process)
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


@contextmanager
def on_signals(handler: Callable[[int], None]) -> Iterator[None]:
    earlier = {number: signal.signal(number, lambda n, _: handler(n)) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
