"""Tensors as the core sees them."""

from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch

from curry_core.handoff.triple import Triple

_SEQUENCES = (list, tuple)
WORDS = {
    "to_eval": "call model.eval()",
    "to_train": "call model.train()",
    "dropout": "pass training=self.training, or use an nn.Dropout module; guard a hand-made mask with self.training",
    "transpose": "transpose or permute",
    "causal": "give the attention a causal mask: is_causal=True, or an upper-triangular attn_mask",
    "freeze": "call requires_grad_(False) on them",
    "hold": "build the optimizer from model.parameters(), after the last change to the model",
    "same_key": "always starts from the same random state",
    "new_key": "seed the generator once, before the loop",
    "average": "wrap the model in DistributedDataParallel and call the wrapper, or all_reduce with ReduceOp.AVG",
}


@lru_cache(4096, typed=True)
def _triple(shape: tuple, dtype: torch.dtype, device: torch.device) -> Triple:
    return Triple(tuple(shape), str(dtype).removeprefix("torch."), str(device))


def triple(tensor: torch.Tensor) -> Triple:
    return _triple(() if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device)


def tensors_in(nest: Any) -> list[torch.Tensor]:
    found = []
    for item in islice(nest.values(), 4096) if isinstance(nest, dict) else nest:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, dict) or (isinstance(item, _SEQUENCES) and item and not isinstance(item[-1], float)):
            found += tensors_in(item)
    return found


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this process holds: a sharded tensor's own shard, a sparse tensor's entries."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def keep_random_state() -> AbstractContextManager:
    # Forking every GPU's stream would start CUDA on each of them.
    started = torch.cuda.is_initialized()
    if not started and torch.backends.mps.is_available():
        return torch.random.fork_rng([0], device_type="mps")
    return torch.random.fork_rng(range(torch.cuda.device_count()) if started else [])


def rank() -> int | None:
    distributed = torch.distributed
    several = distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    return distributed.get_rank() if several else None
