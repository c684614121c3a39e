import importlib.util
import os
import sys

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")

# A folder or file named for a library is collected only where that library is installed.
LIBRARIES = {
    "on_torch": "torch",
    "on_jax": "jax",
    "test_lightning.py": "lightning",
    "test_transformers.py": "transformers",
}


def pytest_ignore_collect(collection_path):
    library = LIBRARIES.get(collection_path.name)
    return True if library and importlib.util.find_spec(library) is None else None


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """A watch doesn't probe inputs in a process that has compiled a model."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.utils.counters.clear()
