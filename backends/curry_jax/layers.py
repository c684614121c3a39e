"""Dropout that is off leaves nothing in a jaxpr, so its layers are made to leave a mark."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from jax.ad_checkpoint import checkpoint_name

from curry_core.patching import Patches, when_imported
from curry_jax import private
from curry_jax.op_kinds import DROPOUT_OFF


def hook_dropout(patches: Patches, on_eager_drop: Callable[[], None]) -> None:
    def call(original: Callable, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(layer, *args, **kwargs)
        rate = getattr(layer, "rate", getattr(layer, "p", 0))
        if not args or not isinstance(rate, float) or not rate:
            return result
        if not private.is_unbatched_eager():
            return checkpoint_name(result, DROPOUT_OFF) if result is args[0] else result
        if result is not args[0]:
            on_eager_drop()
        return result

    def hook(module: ModuleType) -> None:
        patches.around(module.Dropout, "__call__", call)

    for name in ("flax.linen", "flax.nnx", "equinox.nn"):
        when_imported(name, hook)
