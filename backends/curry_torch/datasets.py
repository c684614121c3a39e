"""Reading a DataLoader's or a Dataset's samples directly, so that its order and workers aren't disturbed."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import data

from curry_core.finding import Skip
from curry_core.preflight.pipelines import unbatch

_WHOLE = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def base_and_indices(pipeline: Any) -> tuple[Any, Sequence[int]]:
    """The dataset under any subsets, and the indices of it that the pipeline draws."""
    dataset = pipeline.dataset if isinstance(pipeline, data.DataLoader) else pipeline
    indices: Sequence[int] = range(len(dataset))
    if isinstance(pipeline, data.DataLoader):
        sampler = getattr(pipeline.batch_sampler, "sampler", pipeline.sampler)
        if isinstance(sampler, data.WeightedRandomSampler):
            indices = sampler.weights.nonzero().flatten().tolist()
        elif isinstance(sampler, Iterator):
            raise Skip("the loader's sampler is a one-shot iterator, and reading it would use it up")
        elif isinstance(sampler, data.DistributedSampler):
            indices = range(len(sampler.dataset))
        elif not isinstance(sampler, _WHOLE) and hasattr(sampler, "__len__"):
            indices = sorted({int(index) for index in getattr(sampler, "indices", copy.copy(sampler))})
    while type(dataset) is data.Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    return dataset, indices


def read_pipeline(pipeline: Any) -> Iterator[Any] | None:
    if not isinstance(pipeline, data.DataLoader | data.Dataset):
        return None
    dataset = pipeline.dataset if isinstance(pipeline, data.DataLoader) else pipeline
    if isinstance(dataset, data.IterableDataset):
        if isinstance(dataset, Iterator) or any(isinstance(value, Iterator) for value in vars(dataset).values()):
            raise Skip(
                "the dataset is a one-shot stream, and reading it would use it up; pass a function that makes one"
            )
        return iter(copy.copy(dataset))
    dataset, indices = base_and_indices(pipeline)
    if type(dataset) is data.TensorDataset:
        chunks = (dataset[list(indices[start : start + 1024])] for start in range(0, len(indices), 1024))
        return (sample for chunk in chunks for sample in unbatch(chunk))
    return map(dataset.__getitem__, indices)
