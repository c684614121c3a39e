import dataclasses
import pickle

import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

import curry_train as curry
from on_torch.scripts import CLASSIFIER
from running import curry as run
from running import edited


@curry.checked
def project(
    x: Float[Tensor, "batch d"], w: Float[Tensor, "d out"], bias: "Float[Tensor, 'out'] | None" = None
) -> Float[Tensor, "batch out"]:
    return x @ w


def test_the_error_shows_where_an_axis_was_bound():
    assert pickle.loads(pickle.dumps(project))(torch.ones(2, 3), torch.ones(3, 4)).shape == (2, 4)
    with pytest.raises(curry.HandoffError, match="bias: axis 0 is 5, but out = 4, from w"):
        project(torch.ones(2, 3), torch.ones(3, 4), torch.ones(5))
    with pytest.raises(curry.HandoffError, match="on meta, but x is on cpu"):
        project(torch.ones(2, 3), torch.ones(3, 4, device="meta"))


def test_methods_dataclasses_tuples_and_argument_axes():
    @curry.checked
    @dataclasses.dataclass
    class Batch:
        x: Float[Tensor, "b n"]
        y: Int[Tensor, " b"]

        @curry.checked
        def split(self, at: int, other: "Batch | None" = None) -> tuple[Float[Tensor, "b {at}"], Int[Tensor, " b"]]:
            return self.x[:, :2], self.y

    batch = Batch(torch.ones(3, 4), torch.ones(3, dtype=torch.long))
    assert batch.split(2)[0].shape == (3, 2)
    with pytest.raises(curry.HandoffError, match="return value"):
        batch.split(3)
    with pytest.raises(curry.HandoffError, match="dtype is float32"):
        Batch(torch.ones(3, 4), torch.ones(3))


def test_contracts_check_under_a_full_graph_and_leave_nothing_in_it():
    graphs = []

    def step(x, w):
        return project(curry.handoff("x", x, shape="batch 3", dtype=torch.float32, device="cpu"), w)

    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for size in range(2, 14):
        compiled(torch.ones(size, 3), torch.ones(3, 4))
    assert len(graphs) == 2
    assert [node.name for node in graphs[0].graph.nodes if node.op.startswith("call")] in (
        ["matmul"],
        ["_curry_result"],
    )
    with pytest.raises(Exception, match="d = 3, from x" if torch.__version__ >= "2.10" else "Observed exception"):
        compiled(torch.ones(2, 3), torch.ones(5, 4))


def test_a_survey_walks_upstream_and_raises_the_error_as_it_was():
    with pytest.raises(RuntimeError, match="expected input"), curry.survey() as survey:
        tokens = curry.handoff("tokens", torch.randint(9, (4, 7)), shape="batch seq")
        vectors = nn.Embedding(9, 16)(tokens)
        nn.Conv1d(16, 8, 3)(vectors.tanh())
    (finding,) = survey.findings
    assert (finding.detail, finding.at.text.split()[0]) == ("H1", "vectors")
    assert {row["tag"]: row["status"] for row in finding.survey}.items() >= {
        "tokens": "matching",
        "Embedding": "diverged",
    }.items()
    assert 'curry.handoff("vectors", vectors, shape=(None, 16, None))' in finding.remediation


def test_a_survey_sees_float16_overflow_and_broadcasts():
    with curry.survey() as survey:
        (torch.full((4, 3), 300.0).half() + torch.ones(3).half()).square()
    assert [finding.detail for finding in survey.findings] == ["H2"]
    assert "broadcasts (4, 3) and (3,)" in survey.remarks[0]


class Positional(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.embed, self.head, self.fault = nn.Embedding(50_000, 8192), nn.Linear(8192, 1), fault

    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=None if self.fault == "device" else ids.device)
        scores = self.head((self.embed(ids) + positions[:, None]).mean(1))
        return scores.squeeze() if self.fault == "squeeze" else scores.squeeze(1)


@pytest.mark.parametrize(("fault", "line"), [("", None), ("device", "arange"), ("squeeze", "squeeze()")])
def test_check_shapes_needs_no_weights_and_no_gpu(fault, line):
    result = curry.check_shapes(lambda: Positional(fault), curry.Triple("batch seq", "int64", "cuda"))
    assert [line in finding.at.text for finding in result] == [True] * bool(fault), result
    assert len(result.report.checks) == 6


H1 = ("H1", "h = self.first(x).tanh()", "h = self.first(x).tanh().squeeze()", 'shape="batch 16"')
H2 = ("H2", "h = self.first(x).tanh()", "h = self.first(x).tanh().double()", 'dtype="float32"')


@pytest.mark.parametrize(("hypothesis", "right", "wrong", "expectation"), [H1, H2], ids=["H1", "H2"])
def test_inspect_carries_a_crash_to_a_verdict(hypothesis, right, wrong, expectation, tmp_path):
    broken = "import curry_train as curry\n" + edited(CLASSIFIER, right, wrong)
    pin = f'\n        curry.handoff("hidden", h, {expectation})'
    assert run(tmp_path, "inspect", "--predict", "hidden", hypothesis).status == 2
    assert run(tmp_path, "inspect", source=broken).report["inspection"]["stage"] == "surveyed"
    assert run(tmp_path, "inspect", "--predict", "hidden", hypothesis).status == 1
    pinned = run(tmp_path, "inspect", source=edited(broken, wrong, wrong + pin)).report["inspection"]
    assert (pinned["outcome"], pinned["held"], pinned["verdict"]) == ("unchanged", True, None)
    first = run(tmp_path, "inspect", source=edited(broken, wrong, right + pin))
    assert (first.status, first.report["inspection"]["outcome"]) == (1, "cleared")
    second = run(tmp_path, "inspect")
    assert second.status == 0
    assert "train.py:27 now guards it" in second.report["inspection"]["verdict"]
