"""`Trainer(callbacks=[CurryCallback()])`."""

from typing import Any

from lightning.pytorch import Callback

from curry_core.patching import Patches
from curry_train.integrations.trainers import TrainerGuard


class CurryCallback(TrainerGuard, Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.run = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_index: int) -> None:
        if self.run is not None:
            return

        def objective(model: Any, batch: Any) -> Any:
            with Patches() as patches, trainer.precision_plugin.forward_context():
                patches.set(model, "log", lambda *_, **__: None)
                result = model.training_step(batch, *[batch_index][: model.training_step.__code__.co_argcount - 2])
            return result["loss"] if isinstance(result, dict) else result

        def log(values: dict[str, float]) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(values, step=trainer.global_step)

        # With manual optimization, the step itself would change the weights.
        trial = {"dummy_batch": batch, "objective": objective} if module.automatic_optimization else {}
        self.begin(module, trainer.optimizers, log, **trial)

    def on_train_end(self, *_: Any) -> None:
        self.end()

    on_exception = on_train_end
