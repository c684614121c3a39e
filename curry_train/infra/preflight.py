"""The asserts to run before the first real step. Each returns nothing, or raises `PreflightError`.

One that cannot look warns with `PreflightSkipped`. All take the further keywords of `run_preflight`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from curry_contracts.enforcing import enforce_on_model
from curry_core.finding import Check, Report, Severity
from curry_core.preflight import asserts as core
from curry_core.preflight.asserts import PreflightError as PreflightError
from curry_core.preflight.asserts import PreflightSkipped as PreflightSkipped
from curry_core.preflight.asserts import PreflightWarning as PreflightWarning
from curry_core.preflight.asserts import raise_first
from curry_train.report.result import Result

_run = partial(core.preflight, contracts=enforce_on_model)


class PreflightResult(Result):
    """Every `PreflightError`, empty on success. It prints as a report."""

    def __init__(self, report: Report, ends: list[Check]) -> None:
        super().__init__(map(PreflightError, report.of(Severity.ERROR)), report)
        self.asserts = ends
        self.skipped = [end for end in ends if end.status == "skipped"]


def run_preflight(
    model: Any = None,
    optimizer: Any = None,
    loss_fn: Callable | None = None,
    dummy_batch: Any = None,
    train_pipeline: Any = None,
    val_pipeline: Any = None,
    asserts: str | Iterable[str] = "all",
    *,
    objective: Callable | None = None,
    params: Any = None,
    output_shape: str | tuple | None = None,
    consume: bool = False,
    steps: int = 200,
) -> PreflightResult:
    """Run the eight asserts, and with "all" every other rule that needs no loop. It leaves no trace.

    model: a torch module, an NNX or Equinox model, a `TrainState`, or a Linen module or apply function with `params`.
    optimizer: one or a list; torch, optax or `nnx.Optimizer`.
    dummy_batch: `(inputs, target)`, a dict of keyword arguments, or a function that makes either.
    loss_fn: `loss_fn(output, target)`. Leave it out where the model returns its loss.
    objective: `objective(model, batch)`, for any other loss.
    consume: allow one-shot pipelines to be used up.
    """
    data = {"train_pipeline": train_pipeline, "val_pipeline": val_pipeline, "consume": consume}
    more = {"objective": objective, "params": params, "output_shape": output_shape, "steps": steps}
    return PreflightResult(*_run(asserts, model, optimizer, loss_fn, dummy_batch, **data, **more))


def assert_zero_grad_idempotent(model: Any, optimizer: Any, **more: Any) -> None:
    """After two `zero_grad(set_to_none=True)` calls, no gradient is left."""
    raise_first(*_run("assert_zero_grad_idempotent", model, optimizer, **more))


def assert_train_eval_mode_clean(model: Any, **more: Any) -> None:
    """`train()` and `eval()` leave the model in the mode asked for."""
    raise_first(*_run("assert_train_eval_mode_clean", model, **more))


def assert_input_shape_contract(model: Any, dummy_batch: Any = None, output_shape: Any = None, **more: Any) -> None:
    """The output has the declared shape; with none declared, the batch axis survives."""
    raise_first(*_run("assert_input_shape_contract", model, dummy_batch=dummy_batch, output_shape=output_shape, **more))


def assert_init_loss_is_reasonable(model: Any, dummy_batch: Any = None, loss_fn: Any = None, **more: Any) -> None:
    """The first loss is finite and near ln C, and the loss gets the kind of input that it expects."""
    raise_first(*_run("assert_init_loss_is_reasonable", model, dummy_batch=dummy_batch, loss_fn=loss_fn, **more))


def assert_grad_flows_to_inputs(model: Any, dummy_batch: Any = None, loss_fn: Any = None, **more: Any) -> None:
    """Every trainable parameter can be reached from the loss."""
    raise_first(*_run("assert_grad_flows_to_inputs", model, dummy_batch=dummy_batch, loss_fn=loss_fn, **more))


def assert_no_leak_in_data_pipeline(train_pipeline: Any, val_pipeline: Any, consume: bool = False) -> None:
    """No sample is in both pipelines, and nothing was fitted on both."""
    data = {"train_pipeline": train_pipeline, "val_pipeline": val_pipeline, "consume": consume}
    raise_first(*_run("assert_no_leak_in_data_pipeline", **data))


def assert_dropout_off_in_eval(model: Any, dummy_batch: Any = None, **more: Any) -> None:
    """Nothing drops units in evaluation mode. The functional form can only be seen with a batch."""
    raise_first(*_run("assert_dropout_off_in_eval", model, dummy_batch=dummy_batch, **more))


def assert_optimizer_groups_cover_all_params(model: Any, optimizer: Any, **more: Any) -> None:
    """Every trainable parameter is in some optimizer, and no optimizer holds a stale copy."""
    raise_first(*_run("assert_optimizer_groups_cover_all_params", model, optimizer, **more))


def assert_overfits_single_batch(
    model: Any, optimizer: Any, dummy_batch: Any = None, loss_fn: Any = None, steps: int = 200, **more: Any
) -> None:
    """A copy of the model, trained on one batch, gets its loss down to a tenth."""
    raise_first(*_run("assert_overfits_single_batch", model, optimizer, loss_fn, dummy_batch, steps=steps, **more))
