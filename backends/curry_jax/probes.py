"""Facts for `run_preflight`. JAX's models are values, so a probe can leave no trace on them."""

from typing import Any

import jax
import jax.numpy as jnp

from curry_core.finding import Skip
from curry_core.nested import arrays, map_leaves
from curry_core.preflight.facts import Facts, Optimizer, Parameter, ShapeTrial, brief
from curry_core.preflight.passes import Pass
from curry_core.preflight.setup import Setup
from curry_core.source import user_line
from curry_jax.arrays import WORDS, is_array, is_float, named_leaves
from curry_jax.losses import trace_loss
from curry_jax.models import Model, adapt, batched
from curry_jax.optimizers import probe_updates, unmatched_clauses
from curry_jax.program import Program, quickly_compiled
from curry_jax.replay import Replayer
from curry_jax.tracer import Tracer


def _loss(setup: Setup, model: Model, params: Any, batch: Any, training: bool = True, **more: Any) -> Any:
    call = model.bound(params, training)
    return jnp.mean(
        setup.loss(call if setup.objective else batched(model, call), map_leaves(jnp.asarray, batch), **more)
    )


def _shapes(output: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(array.shape) for array in arrays(output) or jax.tree.leaves(output))


def probe(setup: Setup, facts: Facts) -> None:
    facts.words |= WORDS
    model = adapt(setup.model, setup.params)
    facts.lose(Skip("JAX keeps no gradients, so there are none to clear"), "loop")
    facts.wrong_modes = model.wrong_modes
    facts.parameters = [
        Parameter(name, tuple(leaf.shape), trainable=is_float(leaf)) for name, leaf in named_leaves(model.params)
    ]
    for parameter in facts.parameters:
        parameter.in_collection = any(part.isdigit() for part in parameter.name.split("."))
    if setup.batch is None:
        with facts.measuring("trace", "shapes", "influence"):
            setup.need_batch()
    else:
        if "gradients" in setup.wanted:
            with facts.measuring("trace", "influence"):
                _train_once(setup, model, facts)
        if setup.wanted & {"dropout", "shapes"}:
            _evaluate(setup, model, facts)
    for optimizer in setup.optimizers or model.optimizers:
        with facts.measuring("parameters"):
            _describe_optimizer(setup, model, optimizer, facts)


def _train_once(setup: Setup, model: Model, facts: Facts) -> None:
    def seen(output: Any) -> None:
        facts.shape_trials.append(ShapeTrial(setup.batch_size, _shapes(output), at=model.at or user_line()))

    crashed: list[Any] = [None]
    try:
        with setup.enforcing():
            traced = trace_loss(
                lambda params: _loss(setup, model, params, setup.batch, seen=seen), model.params, crashed.append
            )
    except Skip:
        raise
    except jax.errors.JAXTypeError as error:
        raise Skip(f"the model can't be traced: {brief(error)}") from error
    except Exception as error:
        raise facts.crashed(error, crashed[-1]) from error
    program = Program(traced.jaxpr)
    slots = traced.slots(program, facts.parameters)
    closed_over = {program.inputs[const]: facts.parameters[leaf] for const, leaf in traced.closed_over().items()}
    trace = Tracer(program).trace(slots, closed_over)
    inputs = dict(zip(program.inputs, [*traced.consts, *traced.leaves]))

    def measure(values: list[Any]) -> tuple[Any, list[Any]]:
        given = dict(zip(program.inputs, values))
        loss, pull_back = jax.vjp(
            lambda own: program.run(given | dict(zip(slots, own)), program.outputs, alone=False)[0],
            [given[slot] for slot in slots],
        )
        return loss, [jnp.any(gradient != 0) for gradient in pull_back(jnp.ones_like(loss))[0]]

    loss, nonzero = quickly_compiled(measure)(list(inputs.values()))
    for parameter, any_nonzero in zip(slots.values(), jax.device_get(nonzero)):
        parameter.has_gradient, parameter.nonzero_gradient = True, bool(any_nonzero)
    run = Pass(trace.ops, trace.values[program.outputs[0]], user_line(), float(loss))
    Replayer(program).fill_in(run, trace, inputs, facts, first=True, influence="influence" in setup.wanted)
    facts.passes.append(run)


def _evaluate(setup: Setup, model: Model, facts: Facts) -> None:
    trials = [(setup.batch, setup.batch_size)] * (not facts.shape_trials) + [setup.resized()]
    for batch, size in trials if setup.objective is None else trials[:1]:

        def run(params: Any, batch: Any = batch) -> Any:
            if setup.objective:
                return _loss(setup, model, params, batch, training=False)
            return setup.forward(batched(model, model.bound(params, False)), map_leaves(jnp.asarray, batch))

        try:
            with setup.enforcing():
                traced = trace_loss(run, model.params, lambda _: None)
        except jax.errors.JAXTypeError as error:
            return facts.lose(Skip(f"the model can't be traced: {brief(error)}"), "shapes")
        except Exception as error:
            facts.shape_trials.append(ShapeTrial(size, error=brief(error), at=model.at))
            continue
        program = Program(traced.jaxpr)
        facts.shape_trials.append(
            ShapeTrial(size, tuple(slot.shape for slot in program.outputs), at=model.at or user_line())
        )
        facts.eval_probes.append(
            Pass(Tracer(program).trace(traced.slots(program, facts.parameters)).ops, training=False)
        )
    if setup.objective:
        facts.lose(Skip("an objective hides the model's output; pass loss_fn= instead"), "shapes")


def _selected(setup: Setup, model: Model, optimizer: Any) -> tuple[Any, Any]:
    """The transformation, and the parameters that it is given."""
    if not hasattr(optimizer, "wrt"):
        return optimizer, model.params
    from flax import nnx

    pure = getattr(nnx, "as_pure", None) or nnx.pure  # its name in older releases
    return optimizer.tx, pure(nnx.state(setup.model, optimizer.wrt))


def _describe_optimizer(setup: Setup, model: Model, optimizer: Any, facts: Facts) -> None:
    facts.optimizers.append(own := Optimizer(user_line()))
    transformation, params = _selected(setup, model, optimizer)
    leaves = dict(named_leaves(params))
    known = {parameter.name: parameter for parameter in facts.parameters}
    try:
        responses = probe_updates(
            transformation.init,
            transformation.update,
            jax.tree.structure(params),
            [leaf.shape for leaf in leaves.values()],
        )
    except (TypeError, ValueError, KeyError) as error:
        raise Skip(f"the optimizer could not be tried on these parameters: {brief(error)}") from error
    state = named_leaves(getattr(optimizer, "opt_state", getattr(setup.model, "opt_state", None)))
    slots = [(name, leaf.shape) for name, leaf in state if is_array(leaf) and leaf.ndim]
    mirrors = any(
        name.endswith(own_name) and shape == leaf.shape for name, shape in slots for own_name, leaf in leaves.items()
    )
    for (name, leaf), response in zip(leaves.items(), responses):
        if parameter := known.get(name):
            stale = (
                mirrors
                and not response.frozen
                and not any(path.endswith(name) and shape == leaf.shape for path, shape in slots)
            )
            parameter.passed_through = response.passed_through
            parameter.trainable &= not response.frozen or len(setup.optimizers) > 1
            parameter.optimizers += [own] * (not stale or response.passed_through)
    if hasattr(optimizer, "wrt"):
        facts.unmatched_filters = [*(facts.unmatched_filters or ()), *unmatched_clauses(setup.model, optimizer.wrt)]
        for name in known.keys() - leaves.keys():
            known[name].trainable = False  # a filter freezes on purpose


def overfit(setup: Setup, steps: int) -> list[float]:
    import optax

    model = adapt(setup.model, setup.params)
    transformation, params = _selected(setup, model, setup.optimizers[0])
    chosen, everything = dict(named_leaves(params)), named_leaves(model.params)

    def loss(params: Any, batch: Any) -> Any:
        own = dict(zip(chosen, jax.tree.leaves(params)))
        whole = jax.tree.structure(model.params).unflatten([own.get(name, leaf) for name, leaf in everything])
        return _loss(setup, model, whole, batch)

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any, Any]:
        value, gradients = jax.value_and_grad(loss)(params, setup.need_batch())
        updates, state = transformation.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    state, losses = transformation.init(params), []
    for _ in range(steps):
        params, state, value = step(params, state)
        losses.append(float(value))
        if not losses[-1] > losses[0] / 10:
            break
    return losses
