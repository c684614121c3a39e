"""Facts for `run_preflight`: one training pass, and one small evaluation pass."""

import copy
import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from curry_core.finding import Skip
from curry_core.nested import map_leaves
from curry_core.preflight.facts import Facts, Optimizer, ShapeTrial, brief
from curry_core.preflight.setup import Setup
from curry_core.source import Location, is_user_file, user_line
from curry_torch.arrays import WORDS, local, tensors_in
from curry_torch.modules import describe_parameters, unwrapped, wrong_modes
from curry_torch.passes import add_influence, evaluation_pass, training_pass
from curry_torch.tracer import Tracer
from curry_torch.untouched import untouched


def held_by(optimizer: Any) -> list[torch.Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def looks_loaded(model: nn.Module) -> bool:
    """What libraries leave on a pretrained model, and what only training leaves on any."""
    return any(
        getattr(getattr(module, "config", None), "_name_or_path", "")
        or (getattr(module, "num_batches_tracked", None) is not None and int(module.num_batches_tracked) > 100)
        for module in model.modules()
    )


def eager() -> AbstractContextManager:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def probe(setup: Setup, facts: Facts) -> None:
    model = unwrapped(setup.model)
    facts.words |= WORDS
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise Skip("the model has lazy layers, which a trial would initialise; run it once first")
    facts.loaded = looks_loaded(model) or any(optimizer.state for optimizer in setup.optimizers)
    tracer = Tracer(facts)
    held = [tensor for optimizer in setup.optimizers for tensor in held_by(optimizer)]
    criterion = [setup.loss_fn] if isinstance(setup.loss_fn, nn.Module) else []
    holder = nn.ModuleList([model, *criterion])
    with eager(), untouched(holder, held) as tracer.before_write, torch.inference_mode(False), torch.enable_grad():
        if setup.optimizers and "zero_grad" in setup.wanted:
            with facts.measuring("loop"):
                facts.dangling = [tracer.parameter_of(tensor) for tensor in _dangling(setup.optimizers)]
        if setup.batch is not None and "gradients" in setup.wanted:
            with facts.measuring("trace", "influence"):
                _train_once(setup, model, tracer)
        elif setup.batch is None:
            with facts.measuring("trace", "shapes", "influence"):
                setup.need_batch()
        with facts.measuring("modes"):
            facts.wrong_modes = wrong_modes(model, tracer.modules)
        if setup.batch is not None and setup.wanted & {"dropout", "shapes"}:
            _evaluate(setup, model, tracer)
        elif "dropout" in setup.wanted:
            facts.dropping_in_eval = _dropout_left_on(model)
        describe_parameters([model, *criterion], tracer.modules, tracer.parameter_of)
        for optimizer in setup.optimizers:
            facts.optimizers.append(Optimizer(user_line()))
            for tensor in held_by(optimizer):
                tracer.parameter_of(tensor).optimizers.append(facts.optimizers[-1])
        for tensor, parameter in tracer.parameters.values():
            parameter.trainable = tensor.requires_grad
            facts.parameters.append(parameter)


def _dangling(optimizers: list[Any]) -> list[torch.Tensor]:
    tensors = [tensor for optimizer in optimizers for tensor in held_by(optimizer) if tensor.requires_grad]
    for tensor in tensors:
        tensor.grad = (
            torch.empty_like(tensor).fill_(1) if tensor.numel() < 1 << 16 else tensor.new_ones(()).expand_as(tensor)
        )
    try:
        for optimizer in optimizers * 2:
            optimizer.zero_grad(set_to_none=True)
        return [tensor for tensor in tensors if tensor.grad is not None]
    finally:
        for tensor in tensors:
            tensor.grad = None


def _own_copy(batch: Any) -> Any:
    return map_leaves(lambda item: item.detach().clone().requires_grad_(item.requires_grad), batch, torch.is_tensor)


def _shapes(output: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(tensor.shape) for tensor in tensors_in([output]))


def _forward_at(model: nn.Module) -> Location | None:
    code = getattr(type(model).forward, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code and is_user_file(code.co_filename) else user_line()


def _train_once(setup: Setup, model: nn.Module, tracer: Tracer) -> None:
    facts = tracer.facts
    batch = _own_copy(setup.batch)
    model.train()

    def seen(output: Any) -> None:
        facts.shape_trials.append(ShapeTrial(setup.batch_size, _shapes(output), at=_forward_at(model)))

    try:
        with setup.enforcing(), tracer.running():
            loss = setup.loss(model, batch, seen)
    except Skip:
        raise
    except Exception as error:
        raise facts.crashed(error, tracer.failure) from error
    calls = tracer.take_calls()
    run, _ = training_pass(tracer, calls, loss, user_line())
    for call in calls:
        call.held = {value: tensor for value, tensor in call.held.items() if not value.weighted}
    # Tensors outside the model, such as a teacher's weights, must keep their gradients too.
    earlier = [(tensor, tensor.grad) for tensor, _ in tracer.parameters.values()]
    try:
        for tensor, _ in earlier:
            tensor.grad = None
        if loss.requires_grad:
            loss.mean().backward()
        for tensor, parameter in tracer.parameters.values():
            parameter.has_gradient = tensor.grad is not None
            parameter.nonzero_gradient = parameter.has_gradient and is_nonzero(tensor.grad)
    finally:
        for tensor, gradient in earlier:
            tensor.grad = gradient
    del loss
    facts.passes.append(run)
    if "influence" in setup.wanted:
        add_influence(tracer, run, calls)


def is_nonzero(tensor: torch.Tensor) -> bool:
    flat = local(tensor).reshape(-1)
    return bool(flat[:1024].any() or flat.any())


def _evaluate(setup: Setup, model: nn.Module, tracer: Tracer) -> None:
    facts = tracer.facts
    tracer.taping = tracer.holds = False
    tracer.take_calls()  # what a failed training pass left
    other, size = setup.resized()
    trials = [(setup.batch, setup.batch_size)] * (not facts.shape_trials) + [(other, size)]
    for batch, size in trials if setup.objective is None else trials[:1]:
        try:
            with torch.no_grad(), setup.enforcing(), tracer.running():
                output = (
                    setup.loss(model, _own_copy(batch)) if setup.objective else setup.forward(model, _own_copy(batch))
                )
        except Exception as error:
            places = [Location(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
            at = next((place for place in reversed(places) if is_user_file(place.file)), None)
            facts.shape_trials.append(ShapeTrial(size, error=brief(error), at=at))
            tracer.take_calls()
            continue
        if setup.objective is None:
            facts.shape_trials.append(ShapeTrial(size, _shapes(output), at=_forward_at(model)))
        calls = tracer.take_calls()
        facts.eval_probes += [evaluation_pass(facts, call, calls) for call in calls[1:]]
    if setup.objective:
        facts.lose(Skip("an objective hides the model's output; pass loss_fn= instead"), "shapes")


def _dropout_left_on(model: nn.Module) -> list[str]:
    return [
        name for name, m in model.named_modules() if isinstance(m, nn.modules.dropout._DropoutNd) and m.training and m.p
    ]


def overfit(setup: Setup, steps: int) -> list[float]:
    criterion = setup.loss_fn if isinstance(setup.loss_fn, nn.Module) else None
    model, optimizers, criterion = copy.deepcopy((unwrapped(setup.model), setup.optimizers, criterion))
    own = copy.copy(setup)
    own.loss_fn = criterion or setup.loss_fn
    batch, losses = setup.need_batch(), []
    model.train()

    def closure() -> torch.Tensor:
        model.zero_grad()
        loss = own.loss(model, _own_copy(batch)).mean()
        losses.append(loss.item())
        if loss.requires_grad:
            loss.backward(inputs=[p for p in model.parameters() if p.requires_grad])
        return loss

    for optimizer in optimizers:
        vars(optimizer).pop("step", None)  # a scheduler's wrapper would step the original
        for group in optimizer.param_groups:
            group["lr"] = max(group["lr"], group.get("initial_lr", 0))  # past any warm-up
    with eager(), torch.enable_grad():
        for _ in range(steps):
            optimizers[0].step(closure)
            for optimizer in optimizers[1:]:
                optimizer.step()
            if not losses[-1] > losses[0] / 10:
                break
    return losses
