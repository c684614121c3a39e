"""On a GPU curry refuses these values itself, so it must refuse exactly what torch does on the CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from curry_torch.op_kinds import describe
from curry_torch.ranges import out_of_range

CALLS = {
    "embedding": lambda ids: F.embedding(ids, torch.ones(4, 2), padding_idx=0),
    "bag": lambda ids: F.embedding_bag(ids[None], torch.ones(4, 2)),
    "classes": partial(F.cross_entropy, torch.ones(2, 4)),
    "ignored": partial(F.nll_loss, torch.ones(2, 4), ignore_index=255),
    "pixels": lambda ids: F.cross_entropy(torch.ones(1, 4, 2), ids[None]),
    "soft": lambda ids: F.cross_entropy(torch.ones(2), ids.float()),
    "one-hot": lambda ids: F.one_hot(ids, 4),
    "probabilities": lambda ids: F.binary_cross_entropy(ids / 3, torch.ones(2)),
}


class Asking(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.refused = bool(out_of_range(describe(func), args, kwargs or {}))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", CALLS)
def test_it_agrees_with_torch(name):
    for value in (-100, -1, 0, 3, 4, 255):
        with Asking() as asking:
            try:
                CALLS[name](torch.tensor([1, value]))
                failed = False
            except (IndexError, RuntimeError):
                failed = True
        assert asking.refused == failed, value
