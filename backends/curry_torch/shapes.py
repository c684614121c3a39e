"""Tracing for `survey` and `check_shapes`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from curry_core.finding import Skip
from curry_core.handoff.crash import Crash
from curry_core.handoff.triple import Triple
from curry_core.patching import Patches
from curry_core.preflight.facts import Facts
from curry_core.trace import Op, upstream
from curry_torch.arrays import keep_random_state, tensors_in, triple
from curry_torch.modules import describe_parameters, note_creation
from curry_torch.tracer import Tracer


class Surveyed:
    def __init__(self, overflows: bool = True) -> None:
        self.tracer = Tracer(Facts(), holds=False)
        self._overflow: Crash | None = None
        if overflows:
            self.tracer.on_result = self._look_for_overflow

    def _look_for_overflow(self, op: Op, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        halves = [result for result in results if result.dtype is torch.float16]
        if self._overflow or op.name in ("masked_fill", "where", "full", "log", "empty", "empty_like") or not operands:
            return
        if any(half.isinf().any() for half in halves) and all(t.isfinite().all() for t in operands):
            cause = "a value overflows float16 here", "use bfloat16, or compute this part in float32", op.at
            self._overflow = Crash(OverflowError(f"{op.name} gave a value beyond 65504"), op, known_cause=cause)

    def ops(self) -> list[Op]:
        return [op for call in self.tracer.calls for op in call.ops]

    def crashes(self, error: BaseException | None) -> list[Crash]:
        failure = self.tracer.failure
        describe_parameters(list(self.tracer.modules.roots.values()), self.tracer.modules, self.tracer.parameter_of)
        return list(filter(None, [self._overflow, failure if error and failure and failure.is_behind(error) else None]))


@contextmanager
def survey() -> Iterator[Surveyed]:
    surveyed = Surveyed()
    with surveyed.tracer.running():
        yield surveyed


class _StandIn(TorchFunctionMode):
    """Fake tensors on the meta device stand in for a GPU's: a build without CUDA can't even fake those."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        if func is torch.device:
            return func(*args, **kwargs or {})

        def moved(value: Any) -> Any:
            return (
                torch.device("meta")
                if isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps", "xpu"))
                else value
            )

        return func(*map(moved, args), **{key: moved(value) for key, value in (kwargs or {}).items()})


@contextmanager
def faked() -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensorMode

    with Patches() as patches, keep_random_state(), FakeTensorMode(allow_non_fake_inputs=True), _StandIn():
        patches.set(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
        patches.after(torch.nn.Module, "__init__", note_creation)
        patches.around(torch.nn.Module, "_apply", _replace_tensors)
        yield


def _replace_tensors(_: Callable, module: torch.nn.Module, change: Callable, recurse: bool = True) -> torch.nn.Module:
    """`Module.to` swaps a fake tensor's contents, which fake tensors refuse."""
    for layer in module.modules() if recurse else [module]:
        for name, weight in layer._parameters.items():
            if weight is not None:
                layer._parameters[name] = torch.nn.Parameter(change(weight.detach()), weight.requires_grad)
        layer._buffers.update({name: change(buffer) for name, buffer in layer._buffers.items() if buffer is not None})
    return module


def trace_shapes(build_model: Callable[[], Any], cases: list[dict[Any, Triple]]) -> list[Any]:
    with faked(), torch.no_grad():
        model = build_model()
        device = next((spec.device for spec in cases[0].values() if spec.device), None)
        weights = list(model.parameters())
        if device and all(weight.device.type == "cpu" for weight in weights):
            model.to(device)
        default = device or (weights[0].device if weights else "cpu")
        surveyed = Surveyed(overflows=False)
        return [_try(model, case, default, surveyed) for case in cases]


def _try(model: torch.nn.Module, case: dict[Any, Triple], device: Any, surveyed: Surveyed) -> Any:
    given = {
        key: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=spec.device or device)
        for key, spec in case.items()
    }
    args, kwargs = (
        [t for key, t in given.items() if isinstance(key, int)],
        {k: t for k, t in given.items() if isinstance(k, str)},
    )
    try:
        with surveyed.tracer.running():
            return list(map(triple, tensors_in([model(*args, **kwargs)])))
    except Exception as error:
        if type(error).__name__.startswith(
            ("DataDependent", "DynamicOutputShape", "GuardOnDataDependent", "UnsupportedOperator")
        ):
            return Skip(f"the model needs real values ({error}); try it inside `with curry.survey():`")
        crashes = surveyed.crashes(error)
        for op in (op for crash in crashes for op in (crash.op, *upstream(crash.op.inputs))):
            for value in op.inputs + op.outputs:
                if value.triple.device == "meta":
                    value.triple = value.triple._replace(device=str(device).replace("meta", "cuda"))
        return crashes[0] if crashes else error
