"""`curry check` around real processes and real files."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from on_torch.scripts import BY_HAND, CLASSIFIER
from running import CURRY, curry, edited

WRITES = """
import atexit, os, pathlib, shutil, sqlite3, numpy, torch
os.unlink("old.pt", dir_fd=os.open("runs", os.O_RDONLY))
assert not os.listdir("runs")
shutil.rmtree("runs")
os.makedirs("runs/new")
pathlib.Path("runs/new/log.txt").write_text("step")
assert os.listdir("runs") == ["new"] and open("runs/new/log.txt").read() == "step"
with open("notes.txt", "a") as notes:
    notes.write(" more")
assert open("notes.txt").read() == "mine more"
torch.save({"a": 1}, "best.pt")
assert torch.load("best.pt") == {"a": 1}
os.replace("best.pt", "older.pt")
os.remove("notes.txt")
numpy.save("array.npy", numpy.ones(3))
sqlite3.connect("runs.db").execute("create table runs (a)")
atexit.register(torch.save, {}, os.path.abspath("best.pt"))
os.chdir("runs/new")
open("../../notes.txt", "w").close()
"""


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "mon projet é"
    (folder / "runs").mkdir(parents=True)
    for name in ("runs/old.pt", "best.pt", "notes.txt"):
        (folder / name).write_text("mine")
    return folder


@pytest.mark.parametrize(("ending", "status"), [(BY_HAND, 0), ("raise KeyError('own')", 2)], ids=["trains", "crashes"])
def test_no_file_changes(project, ending, status):
    (project / "train.py").write_text(WRITES + ending)
    before = contents(project)
    ran = curry(project, "check")
    assert ran.status == status, ran.output
    assert contents(project) == before


def test_a_command_that_cannot_be_diverted_ends_the_check(project):
    ran = curry(project, "check", source="import os\nos.system('rm notes.txt')\n" + BY_HAND)
    assert (ran.status, (project / "notes.txt").exists()) == (2, True)
    assert "rm notes.txt" in ran.report["summary"]


def test_no_child_survives(tmp_path):
    start = (
        "import subprocess, sys\nprint('CHILD', subprocess.Popen([sys.executable, '-c', "
        "'import time; time.sleep(99)'], start_new_session=True).pid)\n"
    )
    ran = curry(tmp_path, "check", source=start + BY_HAND)
    child = int(ran.output.split("CHILD")[1].split()[0])
    assert ran.status == 0
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_check_without_a_save(project, number):
    source = (
        "import time, torch\ntry:\n    print('READY', flush=True)\n    "
        "time.sleep(60)\nfinally:\n    torch.save({}, 'best.pt')\n"
    )
    (project / "train.py").write_text(source)
    process = subprocess.Popen(
        [*CURRY, "check", "train.py"], cwd=project, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    assert process.stdout.readline() == "READY\n"
    os.killpg(process.pid, number)
    began = time.monotonic()
    assert "interrupted" in process.communicate(timeout=30)[0]
    assert (process.returncode, (project / "best.pt").read_text()) == (2, "mine")
    assert time.monotonic() - began < 30


def test_steps_is_exact(tmp_path):
    ran = curry(
        tmp_path,
        "check",
        "--steps",
        "27",
        "train.py",
        source=edited(CLASSIFIER, "        optimizer.step()", "        print('STEP')\n        optimizer.step()"),
    )
    assert ran.output.count("STEP") == 27


def test_a_shortened_single_epoch_stops_before_it_publishes(tmp_path):
    ran = curry(tmp_path, "check", source=edited(CLASSIFIER, "range(30)", "range(1)"))
    assert (ran.status, ran.status_of("validation-in-training-mode")) == (0, "passed")
    assert "PUBLISHED" not in ran.output


def test_a_script_that_needs_its_whole_epoch_is_run_again_unshortened(tmp_path):
    source = edited(CLASSIFIER, "total += loss.item()", "total += 1", "    schedule.step()", "    assert total == 101")
    assert curry(tmp_path, "check", source=source).status == 0


def test_a_script_that_never_trains_is_not_called_passed(tmp_path):
    ran = curry(tmp_path, "check", source="import torch\nprint(torch.ones(2))")
    assert (ran.status, ran.report["checks"]) == (2, [])


def test_stdin_sitecustomize_os_exit_and_a_module(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("import builtins\nbuiltins.OWN = 1")
    source = "import os\nassert OWN and input() == 'yes'\n" + edited(BY_HAND, "range(100)", "range(6)") + "os._exit(0)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "own"), "PYTHONIOENCODING": "ascii"}
    ran = curry(tmp_path, "check", "-m", "train", source=source, input="yes\n", env=environment)
    assert (ran.status, ran.report["summary"]) == (0, "checked 6 steps."), ran.output


def test_a_line_can_ignore_a_rule(tmp_path):
    source = edited(
        CLASSIFIER, "self.head(h)", "self.head(h).softmax(1)  # curry: ignore[softmax-before-cross-entropy]"
    )
    assert curry(tmp_path, "check", source=source).codes == []


def test_annotations_are_enforced_without_the_decorator(tmp_path):
    source = "from jaxtyping import Float\n" + edited(
        CLASSIFIER, "(self, x):", '(self, x: Float[torch.Tensor, "b 12"]) -> Float[torch.Tensor, "b N"]:'
    )
    assert curry(tmp_path, "check", source=source.replace("b N", "b 4")).status_of("output-shape") == "passed"
    assert "return self.head" in curry(tmp_path, "check", source=source.replace("b N", "b 5")).blamed("output-shape")


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that not even root can write to")
@pytest.mark.parametrize(("command", "said"), [("check", "checked 20 steps"), ("watch", "training goes on")])
def test_a_read_only_folder(command, said, tmp_path):
    (tmp_path / "train.py").write_text(BY_HAND)
    done = subprocess.run([*CURRY, command, tmp_path / "train.py"], cwd="/proc", capture_output=True, text=True)
    assert (done.returncode, said in done.stdout + done.stderr) == (0, True), done.stderr


def test_a_disk_that_fills_during_a_watch(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))\n"
    ran = curry(tmp_path, "watch", source=limit + BY_HAND + "print('TRAINED', step)")
    assert (ran.status, "TRAINED 99" in ran.output, "the record stops here" in ran.output) == (0, True, True), (
        ran.output
    )


@pytest.mark.parametrize("command", ["check", "watch"])
def test_a_fork_in_the_loop_adds_no_report_and_no_rank(command, tmp_path):
    fork = "    if step == 5:\n        os.fork() or sys.exit()\n        os.wait()\n    loss.backward()\n"
    ran = curry(tmp_path, command, source="import os, sys\n" + edited(BY_HAND, "    loss.backward()\n", fork))
    assert (ran.status, ran.codes, "ranks" in ran.report["summary"]) == (0, [], False), ran.output
