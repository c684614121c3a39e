"""Real processes over gloo."""

import sys

import pytest

from curry_core.record.reader import read_record
from on_torch.scripts import TWO_RANKS
from running import curry, edited

LAUNCH = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node",
    "2",
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
    "train.py",
]
WRAP = "nn.parallel.DistributedDataParallel(net)"
BY_HAND = "        for p in model.parameters():\n            dist.all_reduce(p.grad)\n        optimizer.step()"
SHARDED = edited(
    TWO_RANKS,
    WRAP,
    "fully_shard(net)",
    "from torch import nn",
    "from torch import nn\nfrom torch.distributed.fsdp import fully_shard",
)
FAULTS = {
    "gradient-sync-bypassed": ("model(xb)", "model.module(xb)"),
    "sampler-epoch-not-set": ("    sampler.set_epoch(epoch)\n", ""),
    "replicas-drift": (WRAP, "net"),
    "ranks-share-data": ("sampler=sampler", "shuffle=True"),
    "gradients-summed": (WRAP, "net", "        optimizer.step()", BY_HAND),
}


@pytest.mark.parametrize("code", FAULTS)
def test_a_distributed_fault_names_its_ranks(code, tmp_path):
    ran = curry(tmp_path, "check", *LAUNCH, source=edited(TWO_RANKS, *FAULTS[code]))
    assert (ran.codes, ran.alarms[0]["ranks"]) == ([code], [0, 1]), ran.output


def test_a_rank_that_starts_late_is_waited_for(tmp_path):
    late = "time.sleep(2 * dist.get_rank())\nfor epoch"
    ran = curry(tmp_path, "check", *LAUNCH, source=edited(TWO_RANKS, WRAP, "net", "for epoch", late))
    assert ran.codes == ["replicas-drift"], ran.output


def test_the_healthy_twin_passes_them_all(tmp_path):
    ran = curry(tmp_path, "check", *LAUNCH, source=TWO_RANKS)
    assert [ran.status_of(code) for code in FAULTS] == ["passed"] * len(FAULTS), ran.output


def test_a_sharded_model_is_quiet(tmp_path):
    ran = curry(tmp_path, "check", *LAUNCH, source=SHARDED)
    assert (ran.status, ran.codes) == (0, []), ran.output


def test_a_rank_that_dies_leaves_nothing_hanging(tmp_path):
    source = edited(TWO_RANKS, "    sampler.set_epoch(epoch)", "    assert not (epoch and dist.get_rank())")
    assert curry(tmp_path, "check", *LAUNCH, source=source).status == 2


def test_sharded_statistics_equal_replicated_ones(tmp_path):
    for name, source in {"replicated": TWO_RANKS, "sharded": SHARDED}.items():
        ran = curry(tmp_path, "watch", "--record", name, *LAUNCH, source=source)
        assert (ran.status, ran.codes) == (0, []), ran.output
    (replicated,), (sharded,) = (read_record(tmp_path / name) for name in ("replicated", "sharded"))
    assert sorted(sharded.ranks) == [0, 1]
    for column in ("weight_sq", "gradient_sq", "update_sq"):
        assert sharded.samples[3].columns[column] == pytest.approx(replicated.samples[3].columns[column], rel=1e-3)
