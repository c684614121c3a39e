"""Telling the user's own lines from a library's."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from types import FrameType
from typing import NamedTuple

_PACKAGES = ("curry_core", "curry_train", "curry_contracts", "curry_torch", "curry_jax")
_LIBRARY_MARKS = tuple(f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages"))
_OWN_FOLDERS = [os.path.dirname(spec.origin) for spec in map(find_spec, _PACKAGES) if spec and spec.origin]
_LIBRARY_FOLDERS = tuple(folder + os.sep for folder in (*map(sysconfig.get_path, ("stdlib", "scripts")), *_OWN_FOLDERS))

user_files: dict[str, None] = {}  # every file of the user's met so far, in order


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep)
        return f"{os.path.relpath(self.file) if inside else self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).rstrip()


@cache
def is_user_file(path: str) -> bool:
    if path.startswith("<"):
        return path.startswith(("<ipython", "<stdin>", "<python-input"))
    if os.path.normpath(path).startswith(_LIBRARY_FOLDERS) or any(mark in path for mark in _LIBRARY_MARKS):
        return False
    user_files[path] = None
    return True


def user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The user's frames on the stack, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def location_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno)


def user_line() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(file := frame.f_code.co_filename):
            return Location(file, frame.f_lineno)
        frame = frame.f_back
    return None


def user_stack() -> tuple[Location, ...]:
    return tuple(map(location_of, user_frames()))
