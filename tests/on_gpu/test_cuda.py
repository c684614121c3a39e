"""PyTorch scripts as people write them for a GPU."""

import pytest

import curry_train as curry
from running import bare, edited
from running import curry as run

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

SCRIPT = """
import hashlib
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
y = torch.randint(4, (2560,))
x = torch.randn(4, 12)[y] + torch.randn(2560, 12)
loader = DataLoader(TensorDataset(x, y), 32, shuffle=True)
model = nn.Sequential(nn.Linear(12, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

def loss_of(xb, yb):
    return F.cross_entropy(model(xb), yb)

def step(xb, yb):
    optimizer.zero_grad()
    loss_of(xb, yb).backward()
    optimizer.step()

for epoch in range(3):
    for xb, yb in loader:
        step(xb.cuda(), yb.cuda())
print("WEIGHTS", hashlib.sha1(nn.utils.parameters_to_vector(model.parameters()).numpy(force=True)).hexdigest())
"""
LOOP, MADE, CALL = "for epoch in", "optimizer = torch", "step(xb.cuda(), yb.cuda())"
UPDATE = "    loss_of(xb, yb).backward()\n    optimizer.step()\n"
SCALED = """    with torch.autocast("cuda"):
        loss = loss_of(xb, yb)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""
SCALER = 'scaler = torch.amp.GradScaler("cuda")\n'
CAPTURE = """static = x[:32].cuda(), y[:32].cuda()
with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3):
        step(*static)
torch.cuda.synchronize()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    step(*static)
"""
ONE_RANK = 'torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)\n'
STYLES = {
    "plain": (),
    "pinned workers": ("shuffle=True", "shuffle=True, num_workers=2, pin_memory=True", "b.cuda(", "b.cuda(0, True"),
    "bfloat16": ("def loss_of", '@torch.autocast("cuda", torch.bfloat16)\ndef loss_of'),
    "scaler": (UPDATE, SCALED, LOOP, SCALER + LOOP),
    "fused scaler": (UPDATE, SCALED, LOOP, SCALER + LOOP, "1e-3)", "1e-3, fused=True)"),
    "default device": (LOOP, 'torch.set_default_device("cuda")\n' + LOOP, "shuffle=True", "shuffle=False"),
    "compiled": ("def loss_of", "@torch.compile\ndef loss_of"),
    "compiled into graphs": ("def loss_of", '@torch.compile(mode="reduce-overhead")\ndef loss_of'),
    "captured": (
        *("1e-3)", "1e-3, capturable=True)", LOOP, CAPTURE + LOOP),
        *(CALL, "static[0].copy_(xb), static[1].copy_(yb), graph.replay()"),
    ),
    "DataParallel": (MADE, "model = nn.DataParallel(model, [0, 0])\n" + MADE),
    "DDP": (MADE, ONE_RANK + "model = nn.parallel.DistributedDataParallel(model)\n" + MADE),
}


@pytest.mark.parametrize("style", STYLES)
def test_correct_code_passes(style, tmp_path):
    ran = run(tmp_path, "check", source=edited(SCRIPT, *STYLES[style]))
    assert (ran.status, ran.codes, ran.status_of("gradient-cut")) == (0, [], "passed"), ran.output
    assert not [check for check in ran.report["checks"] if "could not measure" in (check.get("reason") or "")]


@pytest.mark.parametrize("style", STYLES)
def test_a_fault_is_found(style, tmp_path):
    ran = run(tmp_path, "check", source=edited(SCRIPT, *STYLES[style], "(64, 4))", "(64, 4), nn.Softmax(1))"))
    assert ran.codes == ["softmax-before-cross-entropy"], ran.output


@pytest.mark.parametrize("style", STYLES)
def test_watching_changes_no_bit(style, tmp_path):
    ran = run(tmp_path, "watch", "--every", "2", "train.py", source=edited(SCRIPT, *STYLES[style]))
    assert (ran.status, ran.codes, ran.status_of("NAN")) == (0, [], "passed"), ran.output
    assert "training goes on" not in ran.output, ran.output
    assert bare(tmp_path).strip() in ran.output


@pytest.mark.parametrize(
    ("code", "line", "edits"),
    [
        ("wrong-device-or-dtype", "yb", ("yb.cuda()", "yb")),
        ("wrong-device-or-dtype", "Sequential", ("4)).cuda()", "4))")),
        ("index-out-of-range", "y + 1", ("(x, y)", "(x, y + 1)")),
    ],
)
def test_a_crash_is_explained(code, line, edits, tmp_path):
    ran = run(tmp_path, "check", source=edited(SCRIPT, *edits))
    assert (ran.status, ran.codes) == (1, [code]), ran.output
    assert line in ran.blamed(code), ran.output


def build():
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 4)).cuda()
    batch = torch.randn(40, 8, device="cuda"), torch.randint(4, (40,), device="cuda")
    return model, torch.optim.Adam(model.parameters(), fused=True), torch.nn.functional.cross_entropy, batch


def test_run_preflight_leaves_the_random_stream_alone():
    parts = build()
    before = torch.cuda.get_rng_state()
    assert curry.run_preflight(*parts) == []
    assert torch.equal(before, torch.cuda.get_rng_state())


def test_run_preflight_names_a_bad_label_and_leaves_the_gpu_usable():
    *parts, (x, y) = build()
    assert [error.code for error in curry.run_preflight(*parts, (x, y + 4))] == ["index-out-of-range"]
    assert x.sum().isfinite().item()


def test_an_unsampled_step_never_syncs():
    model, optimizer, loss, (x, y) = build()
    with curry.watch(model, optimizer, every=100) as watched:
        try:
            for _ in range(21):
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (watched.step, watched.broken) == (21, False)
