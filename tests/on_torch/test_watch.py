import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import curry_train as curry
from curry_core.record.reader import read_record
from on_torch.scripts import BY_HAND
from running import curry as run


def build(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(inplace=True), nn.Linear(32, 4))
    return model, torch.optim.Adam(model.parameters(), **options)


def step(model, optimizer):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(40, 8)), torch.randint(4, (40,))).backward()
    optimizer.step()


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op.__name__.partition(".")[0])
        return op(*args, **kwargs or {})


def test_an_unsampled_step_adds_one_reduction_and_a_sample_one_transfer(monkeypatch):
    model, optimizer = build()
    transfers = []
    to_numpy = torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda *args, **kwargs: transfers.append(1) or to_numpy(*args, **kwargs))
    step(model, optimizer)
    with Counting() as bare:
        step(model, optimizer)
    with curry.watch(model, optimizer, every=100):
        with Counting() as sampled:
            step(model, optimizer)
        with Counting() as unsampled:
            step(model, optimizer)
        assert len(transfers) == 1
    assert sorted(op for op in unsampled.ops if op != "detach") == sorted(
        [*(op for op in bare.ops if op != "detach"), "sum"]
    )
    assert sampled.ops.count("_local_scalar_dense") == bare.ops.count("_local_scalar_dense")


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_no_fault_and_gradients_are_unscaled(fused, tmp_path):
    model, optimizer = build(fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    with curry.watch(model, optimizer, record=tmp_path) as watched:
        for _ in range(40):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(torch.randn(40, 8)), torch.randint(4, (40,)))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    last = read_record(tmp_path)[0].samples[-1]
    assert scaler.get_scale() < 2.0**30
    assert ([f for f in watched.flags if f.severity != "note"], watched.broken) == ([], False)
    assert last.loss < 3 and last.columns["gradient_sq"].sum() < 100


def test_checkpointing_is_not_run_again():
    counts = []
    for watching in (False, True):
        model, optimizer = build()
        with curry.watch(model, optimizer) if watching else torch.enable_grad():
            torch.utils.checkpoint.checkpoint(model, torch.randn(40, 8), use_reentrant=False).sum().backward()
            optimizer.step()
            assert pickle.dumps(model)
        counts.append(int(model[1].num_batches_tracked))
    assert counts[0] == counts[1]


def test_a_compiled_model_is_not_compiled_again_and_its_activations_are_skipped():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, optimizer = build()
    compiled = torch.compile(model, backend=(counter := CompileCounterWithBackend("aot_eager")))
    step(compiled, optimizer)
    with curry.watch(compiled, optimizer) as watched:
        for _ in range(60):
            step(compiled, optimizer)
    ends = {check.name: check for check in watched.report().checks}
    assert (counter.frame_count, ends["STALLED"].status) == (1, "passed")
    assert "torch.compile" in ends["DEAD"].reason


def test_tied_and_sparse_weights(tmp_path):
    model = nn.ModuleDict({"bag": nn.Embedding(50, 8, sparse=True), "a": nn.Linear(8, 8), "b": nn.Linear(8, 8)})
    model["b"].weight = model["a"].weight
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with curry.watch(model, optimizer, record=tmp_path):
        model["b"](model["a"](model["bag"](torch.tensor([1, 1, 2]))).relu()).sum().backward()
        optimizer.step()
    (attempt,) = read_record(tmp_path)
    assert [layer.name for layer in attempt.layers] == ["bag", "a"]
    assert attempt.samples[0].columns["gradient_sq"][0] == pytest.approx(
        float(model["bag"].weight.grad.to_dense().square().sum()), rel=1e-4
    )


def test_the_command_watches_a_hand_written_update_and_exits_as_the_script_does(tmp_path):
    ran = run(
        tmp_path,
        "watch",
        "--record",
        "record",
        "train.py",
        source=BY_HAND.replace("0.1 *", "1e-7 *") + "raise SystemExit(7)",
    )
    assert (ran.status, ran.codes, ran.output.count("warning[STALLED]")) == (7, ["STALLED"], 1), ran.output
    assert run(tmp_path, "diagnose", "record").codes == ["STALLED"]


def test_the_record_survives_kill_9(tmp_path):
    ran = run(
        tmp_path, "watch", "--record", "record", "train.py", source=BY_HAND + "import os; os.kill(os.getpid(), 9)"
    )
    assert (ran.status, ran.status_of("STALLED")) == (137, "passed")
