import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import curry_train as curry


class Busy(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
        self.calls, self.seen, self.total = 0, [], torch.zeros(())

    def forward(self, x):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        self.total += 1
        self.layers[0].weight.data.mul_(0.9)
        return self.layers(x)

    def dummy_batch(self):
        return torch.randn(10, 6), torch.randint(3, (10,))


def everything(model, optimizer, loader):
    tensors = [
        *model.state_dict().values(),
        *(p.grad for p in model.parameters()),
        model.total,
        torch.get_rng_state(),
        loader.generator.get_state(),
    ]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    return (
        [t.numpy().tobytes() for t in tensors],
        model.calls,
        model.seen[:],
        [m.training for m in model.modules()],
        random.getstate(),
        np.random.get_state()[1].tobytes(),
    )


@pytest.mark.parametrize("loss_fn", [F.cross_entropy, lambda out, y: out @ out], ids=["passes", "raises"])
def test_it_leaves_no_trace(loss_fn):
    model = Busy()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 6)).sum().backward()
    optimizer.step()
    model.layers[1].eval()
    loaders = [
        DataLoader(TensorDataset(torch.randn(30, 6)), 4, shuffle=True, generator=torch.Generator()) for _ in range(2)
    ]
    before = everything(model, optimizer, loaders[0])
    result = curry.run_preflight(model, optimizer, loss_fn, None, *loaders)
    assert everything(model, optimizer, loaders[0]) == before
    assert pickle.dumps(model)
    assert [error.code for error in result] == ["wrong-dimension"] * (loss_fn is not F.cross_entropy), result


def test_all_problems_come_at_once_in_order():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3), nn.Softmax(1))
    data = torch.randn(40, 6)
    result = curry.run_preflight(
        model, torch.optim.SGD(model[1].parameters()), F.cross_entropy, Busy().dummy_batch, data, data[:9]
    )
    assert [error.code for error in result] == [
        "softmax-before-cross-entropy",
        "train-validation-overlap",
        "optimizer-misses-parameter",
    ]
    assert "3 errors" in str(result) and "<article" in result._repr_html_()


def test_an_optimizer_that_does_not_clear():
    class Forgetful(torch.optim.SGD):
        def zero_grad(self, set_to_none=True):
            pass

    model = nn.Linear(2, 2)
    curry.assert_zero_grad_idempotent(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(curry.PreflightError, match="gradients-not-cleared"):
        curry.assert_zero_grad_idempotent(model, Forgetful(model.parameters()))


def test_an_optimizer_with_a_stale_copy():
    model = nn.Linear(2, 2)
    own, stale = torch.optim.SGD(model.parameters()), torch.optim.SGD(copy.deepcopy(model).parameters())
    curry.assert_optimizer_groups_cover_all_params(model, [own])
    with pytest.raises(curry.PreflightError, match="optimizer-holds-stale-parameter"):
        curry.assert_optimizer_groups_cover_all_params(model, [own, stale])


def test_frozen_batchnorm_is_not_a_mode_leak():
    class Frozen(Busy):
        def train(self, mode=True):
            super().train(mode)
            self.layers[1].eval()
            return self

    assert curry.run_preflight(Frozen(), asserts=["train_eval_mode_clean"]).asserts[0].status == "passed"


def test_zero_initialisation_and_checkpointing_pass():
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = nn.Linear(6, 2), nn.Linear(2, 3)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.up, self.down(x), use_reentrant=True)

    result = curry.run_preflight(Adapter(), loss_fn=F.cross_entropy, dummy_batch=Busy().dummy_batch)
    assert (result, result.warnings) == ([], [])


def test_an_annotated_forward_is_the_contract():
    class Annotated(nn.Linear):
        def forward(self, x: Float[torch.Tensor, "batch 6"]) -> Float[torch.Tensor, "batch 3"]:
            return super().forward(x)

    curry.assert_input_shape_contract(Annotated(6, 3), Busy().dummy_batch)
    with pytest.raises(curry.PreflightError, match="3 is expected"):
        curry.assert_input_shape_contract(Annotated(6, 4), Busy().dummy_batch)


def test_a_lazy_model_is_left_uninitialised():
    model = nn.LazyLinear(3)
    with pytest.warns(curry.PreflightSkipped, match="lazy"):
        curry.assert_grad_flows_to_inputs(model, Busy().dummy_batch, F.cross_entropy)
    assert model.has_uninitialized_params()


def test_a_subclass_input_and_a_model_that_cannot_be_copied():
    class Tagged(torch.Tensor):
        pass

    model = nn.Sequential(nn.Linear(6, 3), nn.Softmax(1))
    model.stream = (n for n in itertools.count())
    x, y = Busy().dummy_batch()
    assert [e.code for e in curry.run_preflight(model, None, F.cross_entropy, (x.as_subclass(Tagged), y))] == [
        "softmax-before-cross-entropy"
    ]


def test_the_pytest_fixture_fails_with_the_report(preflight):
    preflight(Busy(), loss_fn=F.cross_entropy)
    with pytest.raises(pytest.fail.Exception, match="fix: pass the logits"):
        preflight(Busy(), loss_fn=lambda out, y: F.cross_entropy(out.softmax(1), y))
