"""`curry demo`."""

import contextlib
import importlib.util
import shutil
import tempfile
from pathlib import Path

from curry_core.config import Config
from curry_train.cli.check import run_check
from curry_train.cli.output import Output, Refusal


def run_demo(framework: str | None) -> int:
    installed = [name for name in ("torch", "jax") if framework in (None, name) and importlib.util.find_spec(name)]
    if not installed:
        raise Refusal(f"the demo needs {framework or 'PyTorch or JAX'}: pip install {framework or 'jax'}")
    # A copy, because lines inside an installed package never count as the user's.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copy(Path(__file__).parents[1] / "demos" / f"faulty_{installed[0]}.py", "train.py")
        outcome = run_check(("train.py",), Config())
        Output().emit(outcome.report)
    return 0 if outcome.status == 1 else 2
