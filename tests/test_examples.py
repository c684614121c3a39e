"""The docs' examples, and the demo, run as written."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from running import CURRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}


@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run_in_order(page, tmp_path):
    source = "\n".join(EXAMPLES[page])
    for library in re.findall(r"^(?:import|from) (?:curry_train\.integrations\.)?(\w+)", source, re.M):
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"needs {library}")
    (tmp_path / "example.py").write_text(source)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_demo_shows_its_two_faults(framework):
    pytest.importorskip(framework)
    done = subprocess.run([*CURRY, "demo", "--framework", framework], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("error[")) == (0, 2), done.stdout


def test_a_finding_points_at_the_line_of_a_notebook_cell():
    pytest.importorskip("torch"), pytest.importorskip("IPython")
    cell = """import torch, curry_train as curry
loss_fn = lambda out, y: torch.nn.functional.cross_entropy(out.softmax(1), y)
result = curry.run_preflight(torch.nn.Linear(4, 3), None, loss_fn, (torch.randn(8, 4), torch.randint(3, (8,))))
print(get_ipython().display_formatter.format(result)[0]["text/html"])"""
    code = f"import IPython; IPython.InteractiveShell.instance().run_cell({cell!r})"
    assert "<pre>2 | loss_fn = " in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
