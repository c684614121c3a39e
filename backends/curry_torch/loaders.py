"""Watches DataLoaders under `curry check`: tags their batches, fast-forwards them, and compares their data."""

import ast
import os
import pickle
import random
import re
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import fetch

from curry_core.patching import Patches
from curry_core.preflight.facts import Loader
from curry_core.preflight.passes import HELD_OUT_WORDS
from curry_core.preflight.pipelines import Split, generators_in, read_split
from curry_core.preflight.samples import digest
from curry_core.script.observation import Observation
from curry_core.script.shortening import Epoch
from curry_core.source import Location, is_user_file, user_line
from curry_core.syntax import enclosing
from curry_core.trace import Kind, Op
from curry_torch.arrays import tensors_in, to_numpy, triple
from curry_torch.datasets import base_and_indices
from curry_torch.tracer import Tracer

SECONDS_A_SPLIT = 0.3


class LoaderWatch:
    def __init__(self, observation: Observation, tracer: Tracer) -> None:
        self.observation, self.tracer = observation, tracer
        self.loaders: dict[int, tuple[data.DataLoader, Loader]] = {}
        self.epochs: weakref.WeakKeyDictionary[Any, tuple[data.DataLoader, Loader, Epoch, list[bytes]]] = (
            weakref.WeakKeyDictionary()
        )

    def install(self, patches: Patches) -> None:
        iterator = data.dataloader._BaseDataLoaderIter
        patches.after(data.DataLoader, "__init__", lambda loader, *_, **__: self._facts_of(loader))
        patches.around(data.DataLoader, "__iter__", self._begin)
        patches.around(iterator, "_next_index", self._next_index)
        patches.around(iterator, "__next__", self._next)
        patches.around(fetch._MapDatasetFetcher, "fetch", self._fetch_in_worker)

    def _facts_of(self, loader: data.DataLoader) -> Loader:
        if id(loader) not in self.loaders:
            shuffled = isinstance(loader.sampler, data.RandomSampler) and loader.generator is None
            facts = Loader(user_line(), None, shuffled, workers=loader.num_workers, batch_size=loader.batch_size)
            self.loaders[id(loader)] = loader, facts
            self.observation.facts.loaders.append(facts)
        return self.loaders[id(loader)][1]

    def _begin(self, original: Callable, loader: data.DataLoader) -> Any:
        self._starting = id(loader)  # forked workers inherit it
        with self.tracer.mute():
            iterator = original(loader)
        with self.tracer.aside("data"):
            facts = self._facts_of(loader)
            facts.fetched_at, facts.epochs = user_line(), facts.epochs + 1
            sized = not isinstance(loader.dataset, data.IterableDataset) and hasattr(loader._index_sampler, "__len__")
            facts.batches = len(loader) if sized else None
            sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
            if type(sampler) is data.DistributedSampler and sampler.shuffle:
                facts.sampler_epochs.append(sampler.epoch + sampler.seed)
            self.epochs[iterator] = loader, facts, Epoch(self.observation, facts.batches, self._forwards), []
        return iterator

    def _forwards(self) -> int:
        return self.tracer.forwards

    def _next_index(self, original: Callable, iterator: Any) -> Any:
        index = original(iterator)
        if iterator in self.epochs and (epoch := self.epochs[iterator][2]).should_skip_ahead():
            deadline = time.monotonic() + 1
            for count, later in enumerate(iterator._sampler_iter if epoch.batches else ()):
                index = later
                if count % 64 == 0 and time.monotonic() > deadline:
                    break
            iterator._sampler_iter = iter(())
        return index

    def _next(self, original: Callable, iterator: Any) -> Any:
        if iterator not in self.epochs:
            return original(iterator)
        loader, facts, epoch, first_batches = self.epochs[iterator]
        self.tracer.before_forward()
        if epoch.steps:
            facts.steps_per_batch = epoch.steps / max(1, epoch.yielded)
        self.observation.inside_loader = False
        with self.tracer.mute():
            batch = original(iterator)
        self.observation.inside_loader = True
        epoch.yielded += 1
        with self.tracer.aside("data"):
            tensors = tensors_in([batch])
            self._tag(loader, facts, tensors)
            if facts.workers > 1 and len(first_batches) < 4 and tensors and tensors[0].numel() > 8:
                first_batches.append(digest(np.ascontiguousarray(to_numpy(tensors[0]))))
                if len(first_batches) == 4 and first_batches[0] == first_batches[1] != first_batches[-1]:
                    facts.repeated_randomness = "each worker yields the same batches"
        return batch

    def _tag(self, loader: data.DataLoader, facts: Loader, tensors: list[torch.Tensor]) -> None:
        dataset = loader.dataset
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        held = getattr(dataset, "__dict__", {}).values()
        stored = tensors_in([item for item in held if torch.is_tensor(item) or type(item) is tuple])[:16]
        code = getattr(getattr(type(dataset), "__getitem__", None), "__code__", None)
        own = code and is_user_file(code.co_filename)
        at = Location(code.co_filename, max(line or 0 for *_, line in code.co_lines())) if code and own else facts.at
        for tensor in tensors[:64]:
            sources = [s for s in stored if s.dtype == tensor.dtype and s.shape[1:] == tensor.shape[1:]]
            op = Op(Kind.INDEX, "batch", tuple(map(self.tracer.value_of, sources if len(sources) == 1 else ())), at)
            value = self.tracer.bind(tensor, op.add_output(triple(tensor), False))
            value.loader, value.constant, value.weighted = facts, False, False

    def _fetch_in_worker(self, original: Callable, fetcher: Any, index: Any) -> Any:
        """Leave word of the random streams that a worker's first batch advanced."""
        worker = data.get_worker_info()
        if worker is None or vars(fetcher).setdefault("_curry_fetches", [])[:1]:
            return original(fetcher, index)
        fetcher._curry_fetches.append(index)
        before = _random_states(fetcher.dataset)
        batch = original(fetcher, index)
        moved = {
            name: before.get(name, b"") + state
            for name, state in _random_states(fetcher.dataset).items()
            if state != before.get(name)
        }
        name = f"worker-{os.getppid()}-{getattr(self, '_starting', 0)}-{worker.id}"
        (self.observation.folder / name).write_bytes(pickle.dumps(moved))
        return batch

    def collect(self) -> None:
        facts = self.observation.facts
        for key, (_, loader) in self.loaders.items():
            loader.held_out = _is_named_held_out(loader.at)
            files = sorted(self.observation.folder.glob(f"worker-{os.getpid()}-{key}-[01]"))
            if len(files) == 2 and all(contents := [file.read_bytes() for file in files]):
                first, second = map(pickle.loads, contents)
                if same := [name for name in first if first[name] == second.get(name)]:
                    loader.repeated_randomness = f"two workers drew the same numbers from {same[0]}"
        feeding = {run.input.loader for run in facts.passes if run.loss and run.input}
        scored = {run.input.loader for run in facts.passes if not run.loss and run.input and run.is_validation}
        training = [source for source, loader in self.loaders.values() if loader in feeding or loader.steps_per_batch]
        others = [
            (source, loader)
            for source, loader in self.loaders.values()
            if not any(source is other for other in training) and (loader in scored or loader.held_out)
        ]
        if training and not isinstance(training[0].dataset, data.IterableDataset):
            with facts.measuring():
                self._compare(training[0], others[:3])

    def _compare(self, training: data.DataLoader, others: list[tuple[data.DataLoader, Loader]]) -> None:
        base, indices = base_and_indices(training)
        read = None
        for source, loader in others:
            own_base, own_indices = base_and_indices(source)
            # Two views of one dataset are compared by index, which random augmentation can't hide.
            if own_base is base and not set(indices).isdisjoint(own_indices):
                train, held = (Split([str(i).encode() for i in part], complete=True) for part in (indices, own_indices))
            else:
                train = read = read or read_split(training, SECONDS_A_SPLIT)
                held = read_split(source, SECONDS_A_SPLIT)
            held.at, held.is_held_out = loader.at, loader.held_out
            if train.digests and held.digests:
                self.observation.facts.splits.append((train, held))


def _is_named_held_out(at: Location | None) -> bool:
    for node in reversed(enclosing(at) if at else []):
        name = (
            node.name
            if isinstance(node, ast.FunctionDef)
            else ast.unparse(node.targets[0])
            if isinstance(node, ast.Assign)
            else ""
        )
        if name:
            return (
                bool(re.match(f"(.*[._])?({'|'.join(HELD_OUT_WORDS)})(_|load|$)", name.lower()))
                and "train" not in name.lower()
            )
    return False


def _random_states(dataset: Any) -> dict[str, bytes]:
    states = {
        "numpy.random": np.random.get_state(),
        "random": random.getstate(),
        "torch": to_numpy(torch.get_rng_state()),
    }
    for name, generator in generators_in([dataset]):
        state = generator.get_state() if isinstance(generator, torch.Generator) else generator
        states[f"the generator `{name}`"] = to_numpy(state) if torch.is_tensor(state) else state
    return {name: digest(pickle.dumps(state)) for name, state in states.items()}
