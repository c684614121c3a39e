"""Keeps a checked script from harming anything: diverts native writers too, and ends the check at what is left."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from curry_core.patching import Patches, when_imported
from curry_core.script.overlay import WRITE_FLAGS, Overlay
from curry_core.source import is_user_file

CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR")
HOME_CACHES = (".cache", "Library/Caches", ".triton", ".nv", ".keras", "tensorflow_datasets", "scikit_learn_data")

# Programs that a script may start: they only read, or are Python and so are diverted too.
HARMLESS = re.compile(
    r"(\S*/)?(python[\d.]*|torchrun|accelerate|nvidia-smi|nvcc|uname|hostname|whoami|which|lscpu|nproc|free|df|du|ls"
    r"|cat|head|tail|wc|grep|echo|date|pwd|sleep|true|clear|stty|tput|pip3? (freeze|list|show)"
    r"|git (-C \S+ )?(rev-parse|describe|log|show|status|diff|ls-files|branch --show-current|config --get))(\s|$)"
)
LIBRARY_TOOLS = re.compile(
    r"(\S*/)?(\S*(gcc|g\+\+|cc|c\+\+|clang)\S*|ldconfig|ld|objdump|file|ninja|"
    r"ptxas|fc-list|sysctl|getconf|lsb_release|git version)(\s|$)"
)

# Functions that write or read in native code: (module, owner, name, index of the path, its keyword, writes).
NATIVE = (
    ("torch", "serialization._open_zipfile_writer_file", "__init__", 1, "name", True),
    ("torch", "jit.ScriptModule", "save", 1, "f", True),
    ("torch", "jit.RecursiveScriptModule", "save", 1, "f", True),
    ("torch", "UntypedStorage", "from_file", 0, "filename", False),
    ("torch.export", "", "save", 1, "f", True),
    ("safetensors", "", "serialize_file", 1, "filename", True),
    ("cv2", "", "imwrite", 0, "filename", True),
    ("cv2", "", "imread", 0, "filename", False),
    ("pyarrow", "", "memory_map", 0, "path", False),
    ("pyarrow.parquet", "ParquetWriter", "__init__", 1, "where", True),
)
# Functions that open a file in place: its content is copied first.
IN_PLACE = (
    ("sqlite3", "", "connect", 0, "database"),
    ("sqlite3.dbapi2", "", "connect", 0, "database"),
    ("h5py", "File", "__init__", 1, "name"),
)
# Uploads, and writers that work in native threads. They do nothing during a check.
DROPPED = (
    ("huggingface_hub.hf_api", ("create_commit", "upload_folder", "upload_file", "upload_large_folder")),
    ("mlflow", ("set_tracking_uri",)),
    ("wandb", ("login",)),
    (
        "orbax.checkpoint",
        ("Checkpointer.save", "AsyncCheckpointer.save", "StandardCheckpointer.save", "CheckpointManager.save"),
    ),
    (
        "huggingface_hub.hf_api",
        ("HfApi.create_commit", "HfApi.upload_folder", "HfApi.upload_file", "HfApi.upload_large_folder"),
    ),
)
ENDS_THE_CHECK = (("tensorstore", "open"), ("lmdb", "open"), ("huggingface_hub.hf_api", "HfApi.delete_repo"))

End = Callable[[str], NoReturn]
on_outward_call: list[Callable[[], None]] = []  # told before the script starts a program or opens a connection


def install(scratch: str, end: End) -> None:
    caches = [os.environ[name] for name in CACHE_VARIABLES if os.environ.get(name)]
    overlay = Overlay(scratch, caches + [os.path.join(os.path.expanduser("~"), name) for name in HOME_CACHES])
    overlay.install(end)
    sys.addaudithook(partial(_audit, overlay, end))
    for module, owner, name, index, keyword, writes in NATIVE:
        divert = overlay.for_writing if writes else overlay.for_reading
        when_imported(module, partial(_wrap, f"{owner}.{name}", partial(_with_path, divert, index, keyword)))
    for module, owner, name, index, keyword in IN_PLACE:
        when_imported(module, partial(_wrap, f"{owner}.{name}", partial(_in_place, overlay, index, keyword)))
    for module, names in DROPPED:
        for name in names:
            when_imported(module, partial(_wrap, name, lambda *_, **__: None))
    for module, name in ENDS_THE_CHECK:
        when_imported(module, partial(_wrap, name, partial(_refuse_writes, end, f"{module}.{name}")))
    when_imported("huggingface_hub.hf_api", partial(_wrap, "HfApi.create_repo", _pretend_repo))
    when_imported("huggingface_hub.hf_api", lambda hub: setattr(hub, "create_repo", hub.api.create_repo))
    when_imported(
        "wandb", partial(_wrap, "init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))
    )
    when_imported("safetensors", partial(_wrap, "safe_open", partial(_with_path, overlay.for_reading, 0, "filename")))


def _wrap(path: str, handler: Callable[..., Any], module: ModuleType) -> None:
    *owners, name = path.strip(".").split(".")
    owner: Any = module
    for part in owners:
        owner = getattr(owner, part, None)
    if hasattr(owner, name):
        Patches().around(owner, name, handler)


def _with_path(divert: Callable, index: int, keyword: str, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    if keyword in kwargs:
        kwargs[keyword] = divert(kwargs[keyword])
    elif len(args) > index:
        args = (*args[:index], divert(args[index]), *args[index + 1 :])
    return original(*args, **kwargs)


def _in_place(overlay: Overlay, index: int, keyword: str, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    mode = kwargs.get("mode", args[2] if len(args) > 2 else "r") if keyword == "name" else "a"

    def divert(path: Any) -> Any:
        if isinstance(path, str) and path.startswith("file:"):
            name, mark, query = path.removeprefix("file:").partition("?")
            return path if "mode=ro" in query or "mode=memory" in query else f"file:{divert(name)}{mark}{query}"
        if path == ":memory:":
            return path
        return overlay.for_reading(path) if mode == "r" else overlay.for_writing(path, keep=mode != "w")

    return _with_path(divert, index, keyword, original, *args, **kwargs)


def _refuse_writes(end: End, name: str, original: Callable, /, *args: Any, **kwargs: Any) -> Any:
    reads = kwargs.get("readonly") or (
        name == "tensorstore.open" and not any(map(kwargs.get, ("create", "write", "delete_existing")))
    )
    return original(*args, **kwargs) if reads else end(f"the script calls {name}, whose writes curry cannot divert")


def _pretend_repo(original: Callable, api: Any, /, repo_id: str, **kwargs: Any) -> Any:
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(
        f"{api.endpoint}/{repo_id if '/' in repo_id else 'user/' + repo_id}"
    )


def _audit(overlay: Overlay, end: End, event: str, args: tuple) -> None:
    if event == "open":
        path, _, flags = args
        if flags & WRITE_FLAGS and (full := overlay.protected(path)):
            through_opener = sys._getframe(1).f_code.co_name == "_open"
            if not (through_opener or os.fsdecode(path).startswith(overlay.upper)):
                end(f"the script writes {full} in a way that curry cannot divert")
    elif event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"):
        words = [args[0]] if event == "os.system" else args[1]
        command = " ".join(map(os.fsdecode, [words] if isinstance(words, str | bytes) else words))
        _before_command(re.sub(r"^\S*/(ba)?sh -c ", "", command), end)
    elif event == "socket.connect" and isinstance(args[1], tuple):
        for listener in on_outward_call:
            listener()


def _before_command(command: str, end: End) -> None:
    frame = sys._getframe(2)
    while frame.f_back and os.path.basename(frame.f_code.co_filename) in ("subprocess.py", "<frozen os>", "os.py"):
        frame = frame.f_back
    by_user = is_user_file(frame.f_code.co_filename)
    for listener in on_outward_call if by_user else ():
        listener()
    command = re.sub(r"\d?>\s*(/dev/null|&\d)", "", command)
    is_python = command.startswith(sys.executable) and not re.search(
        r"\s-\w*[IES]\s", command.partition(" -c ")[0] + " "
    )
    parts = [part.strip() for part in re.split(r"[;&|\n]+", command)]
    known = all(HARMLESS.match(part) or (not by_user and LIBRARY_TOOLS.match(part)) for part in parts)
    if not (is_python or (known and not re.search(r"[>`]|\$\(", command))):
        end(f"the script runs `{command[:80]}`, whose writes curry cannot divert")
