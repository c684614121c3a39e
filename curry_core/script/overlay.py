"""A copy-on-write view of the file system: writes land in a scratch folder, and deletes only hide."""

import builtins
import errno
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from curry_core.patching import Patches

MAX_COPY = 2 << 30
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NAMES = ("open", "stat", "lstat", "mkdir", "scandir", "rmdir", "replace", "getcwd", "readlink")
real = SimpleNamespace(**{name: getattr(os, name) for name in _NAMES}, file=io.open, rmtree=shutil.rmtree)


def _exists(path: str) -> bool:
    try:
        real.lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: str) -> bool:
    return _exists(os.path.join(path, "."))


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))


def _by_path(name: str, handler: Callable, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Spell out the names that are given relative to a folder's descriptor."""
    for keyword, index in (("dir_fd", int(name == "symlink")), ("src_dir_fd", 0), ("dst_dir_fd", 1)):
        if kwargs.get(keyword) is not None and len(args) > index and sys.platform == "linux":
            path = os.path.join(real.readlink(f"/proc/self/fd/{kwargs.pop(keyword)}"), os.fsdecode(args[index]))
            args = (*args[:index], path, *args[index + 1 :])
    return handler(original, *args, **kwargs)


class Overlay:
    def __init__(self, scratch: str, caches: list[str]) -> None:
        self.scratch = os.path.join(scratch, "")
        self.upper = os.path.join(scratch, "files")
        self.project = os.path.join(os.getcwd(), "")
        self.free = ("/dev/", "/proc/", "/sys/", self.scratch)
        self.caches = tuple(c for cache in caches if not self.project.startswith(c := os.path.join(cache, "")))
        self.hidden: set[str] = set()

    def protected(self, path: Any) -> str | None:
        """The absolute path, if it is one that the script may not change."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(path)
        full = os.path.normpath(name if os.path.isabs(name) else os.path.join(real.getcwd(), name))
        if full.startswith(self.upper + os.sep):
            return full[len(self.upper) :]
        shared_memory = full.startswith("/dev/shm/") and full.count("/") > 3  # a folder there is the user's
        if (
            not name
            or ((full + os.sep).startswith(self.free + self.caches) and not shared_memory)
            or "__pycache__" in full
        ):
            return None
        return full

    def copy_of(self, full: str) -> str:
        return self.upper + os.path.splitdrive(full)[1]

    def is_hidden(self, full: str) -> bool:
        return any(full == gone or full.startswith(gone + os.sep) for gone in self.hidden)

    def for_reading(self, path: Any) -> Any:
        if (full := self.protected(path)) is None:
            return path
        copy = self.copy_of(full)
        if self.is_hidden(full) or (_exists(copy) and not (_is_folder(copy) and _exists(full))):
            return copy
        return full if real.getcwd().startswith(self.upper) else path

    def for_writing(self, path: Any, keep: bool = False) -> Any:
        """Where a write goes. With `keep`, the present content is copied there first."""
        if (full := self.protected(path)) is None:
            return path
        copy = self.copy_of(full)
        if not _is_folder(self.for_reading(os.path.dirname(full))):
            raise _error(errno.ENOENT, path)
        self._make_folders(os.path.dirname(copy))
        if keep and not _exists(copy) and not self.is_hidden(full) and _exists(full):
            if _is_folder(full):
                real.mkdir(copy)
            elif real.stat(full).st_size > MAX_COPY:
                self.end(f"the script opens {full} for changing, and it is over the 2 GiB that curry will copy")
            else:
                with real.file(full, "rb") as source, real.file(copy, "wb") as target:
                    shutil.copyfileobj(source, target)
        return copy

    def _make_folders(self, folder: str) -> None:
        if not _exists(folder):
            self._make_folders(os.path.dirname(folder))
            with suppress(FileExistsError):
                real.mkdir(folder)

    def install(self, end: Callable[[str], Any]) -> None:
        self.end = end
        patches = Patches()
        patches.around(builtins, "open", self._open)
        patches.set(io, "open", builtins.open)
        handlers: dict[str, Callable[..., Any]] = {
            "open": self._open_descriptor,
            **dict.fromkeys(("stat", "lstat", "access", "readlink", "chdir"), self._read),
            **dict.fromkeys(("chmod", "utime", "truncate", "chown", "setxattr"), self._modify),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            "symlink": partial(self._link, False),
            "link": partial(self._link, True),
            "mkdir": self._mkdir,
            "listdir": self._listdir,
            "scandir": self._scandir,
            "getcwd": lambda original: original().removeprefix(self.upper),
        }
        for name, handler in handlers.items():
            if original := getattr(os, name, None):
                patches.around(os, name, partial(_by_path, name, handler))
                for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                    if original in supported:
                        supported.add(getattr(os, name))
        patches.around(shutil, "rmtree", self._remove_tree)
        tempfile.tempdir = None

    def _open(self, original: Callable, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener") or self.protected(file) is None:
            return original(file, mode, *args, **kwargs)
        writes = bool(set(mode) & set("wax+"))
        target = self.for_writing(file, keep="w" not in mode) if writes else self.for_reading(file)
        if target is not file:  # through an opener, the file keeps the name that the script gave it
            kwargs["opener"] = lambda _, flags: real.open(target, flags, 0o666)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Callable, /, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.for_writing(path, not flags & os.O_TRUNC) if flags & WRITE_FLAGS else self.for_reading(path)
        return original(path, flags, *args, **kwargs)

    def _read(self, original: Callable, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.for_reading(path) if kwargs.get("dir_fd") is None else path, *args, **kwargs)

    def _modify(self, original: Callable, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.for_writing(path, keep=True), *args, **kwargs)

    def _mkdir(self, original: Callable, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if self.protected(path) and _exists(self.for_reading(path)):
            raise _error(errno.EEXIST, path)
        original(self.for_writing(path), *args, **kwargs)

    def _remove(self, original: Callable, /, path: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or (full := self.protected(path)) is None:
            return original(path, **kwargs)
        if not _exists(self.for_reading(path)):
            raise _error(errno.ENOENT, path)
        if original is real.rmdir and os.listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        self._hide(full)

    def _remove_tree(
        self, original: Callable, /, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        if (full := self.protected(path)) is None:
            return original(path, ignore_errors, *args, **kwargs)
        if not ignore_errors and not _exists(self.for_reading(path)):
            raise _error(errno.ENOENT, path)
        self._hide(full)

    def _hide(self, full: str) -> None:
        if _exists(full):
            self.hidden.add(full)
        if _exists(copy := self.copy_of(full)):
            real.replace(copy, os.path.join(tempfile.mkdtemp(dir=self.scratch), "removed"))

    def _rename(self, original: Callable, /, src: Any, dst: Any, **kwargs: Any) -> None:
        full = self.protected(src)
        if full is None:
            return original(src, self.for_writing(dst), **kwargs)
        if not _exists(self.for_reading(src)):
            raise _error(errno.ENOENT, src)
        if _exists(full) and not self.is_hidden(full) and _is_folder(full):
            shutil.copytree(src, dst, dirs_exist_ok=True)
        else:
            original(self.for_writing(src, keep=True), self.for_writing(dst), **kwargs)
        self._hide(full)

    def _link(self, hard: bool, original: Callable, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """A link to a real file would let later writes through, so it points at a copy."""
        target = os.path.join(os.path.dirname(os.fsdecode(dst)), os.fsdecode(src)) if not hard else src
        if self.protected(dst) is None and self.protected(target) is None:
            return original(src, dst, *args, **kwargs)
        if _exists(self.for_reading(dst)):
            raise _error(errno.EEXIST, dst)
        if _is_folder(self.for_reading(target)):
            if hard:
                raise _error(errno.EPERM, dst)
            if (full := self.protected(target)) and _exists(full) and not self.is_hidden(full):
                self.end(f"the script links to the folder {full}, and writes through the link could not be diverted")
        original(self.for_writing(target, keep=True), self.for_writing(dst), *args, **kwargs)

    def _layers(self, path: Any) -> tuple[str, list[str]] | None:
        """A folder's absolute path and its layers, where the script has changed it."""
        full = self.protected("." if path is None else path)
        if full is None or not (self.hidden or _exists(self.copy_of(full))):
            return None
        layers = [self.copy_of(full)] + ([] if self.is_hidden(full) else [full])
        if not (layers := [layer for layer in layers if _exists(layer)]):
            raise _error(errno.ENOENT, path)
        return full, layers

    def _entries(self, full: str, layers: list[str]) -> list[os.DirEntry]:
        found: dict[str, os.DirEntry] = {}
        for layer in layers:
            with real.scandir(layer) as entries:
                found = {e.name: e for e in entries if layer != full or not self.is_hidden(e.path)} | found
        return list(found.values())

    def _listdir(self, original: Callable, /, path: Any = None) -> list:
        layers = self._layers(path)
        return [entry.name for entry in self._entries(*layers)] if layers else original(path)

    def _scandir(self, original: Callable, /, path: Any = None) -> Any:
        layers = self._layers(path)
        return _Listing(_Entry(entry, path or ".") for entry in self._entries(*layers)) if layers else original(path)


class _Entry:
    def __init__(self, entry: os.DirEntry, folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Listing:
    def __init__(self, entries: Any) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close
