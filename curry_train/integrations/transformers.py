"""`Trainer(callbacks=[CurryCallback()])`, or `CurryCallback().attach(trainer)` to reach the trainer's loggers too."""

from typing import Any

from transformers import TrainerCallback

from curry_core.nested import map_leaves
from curry_core.preflight.pipelines import keep_random_state
from curry_train.integrations.trainers import TrainerGuard


class CurryCallback(TrainerGuard, TrainerCallback):
    def attach(self, trainer: Any) -> "CurryCallback":
        """Callbacks see a log in order, so this one has to come before the loggers."""
        trainer.callback_handler.callbacks.insert(0, self)
        return self

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, train_dataloader: Any, **_: Any
    ) -> None:
        self._unlogged: dict[str, float] = {}
        dataset, batch = train_dataloader.dataset, None
        # Straight from the dataset: the loader's order must not be touched.
        if hasattr(dataset, "__len__") and not hasattr(train_dataloader.dataset, "_ex_iterable"):
            with keep_random_state(dataset, train_dataloader.collate_fn):
                batch = train_dataloader.collate_fn(
                    [dataset[i] for i in range(min(len(dataset), args.per_device_train_batch_size))]
                )
            batch = map_leaves(lambda tensor: tensor.to(args.device), dict(batch))
        self.begin(model, [getattr(optimizer, "optimizer", optimizer)], self._unlogged.update, dummy_batch=batch)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
        unlogged = getattr(self, "_unlogged", {})
        for entries in (logs, *state.log_history[-1:]):
            entries.update(unlogged)
        unlogged.clear()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.end()
