import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from jaxtyping import Array, Float

import curry_train as curry


@curry.checked
def total(x: Float[Array, "n 3"]) -> Float[Array, ""]:
    return curry.handoff("x", x, shape="n 3", dtype=jnp.float32, device="cpu").sum()


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])], ids=["jit", "grad", "vmap"]
)
def test_contracts_check_under_transforms(transform):
    assert transform(total)(jnp.ones((2, 3))).sum() == total(jnp.ones((2, 3)))
    with pytest.raises(curry.HandoffError, match="3 is expected"):
        transform(total)(jnp.ones((2, 4)))


def test_a_survey_finds_the_call_that_donated():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    with pytest.raises(RuntimeError), curry.survey() as survey:
        step = jax.jit(lambda x: x + 1, donate_argnums=0)
        x = jnp.ones(3)
        step(x)
        x + 1
    assert survey.findings[0].at.text.strip() == "step(x)"


def test_a_survey_walks_upstream_inside_jit():
    def pooled(x):
        h = x.mean(0)
        return jnp.tanh(h) @ jnp.ones((7, 2))

    with pytest.raises(TypeError), curry.survey() as survey:
        jax.jit(pooled)(jnp.ones((7, 5)))
    assert survey.findings[0].at.text.strip() == "h = x.mean(0)"


@pytest.mark.parametrize(
    "build", [lambda: nnx.Linear(40_000, 40_000, rngs=nnx.Rngs(0)), lambda: linen.Dense(40_000)], ids=["nnx", "linen"]
)
def test_check_shapes_allocates_nothing(build):
    result = curry.check_shapes(build, "batch 40000")
    assert [check.status for check in result.report.checks] == ["passed"] * 4, result


def test_one_step_can_be_watched_twice():
    step = jax.jit(lambda w: w - 0.1 * jax.grad(lambda w: (jnp.ones((4, 3)) @ w).sum())(w))
    for _ in range(2):
        with curry.watch() as run:
            run.wrap(step)(jnp.ones((3, 2)))
        assert (run.step, run.broken) == (1, False)


def test_check_shapes_finds_a_wrong_width():
    (finding,) = curry.check_shapes(lambda: nnx.Linear(8, 2, rngs=nnx.Rngs(0)), "batch 9")
    assert "needs 8" in finding.message


def test_an_alias_that_names_itself_does_not_hide_the_other_annotations():
    @curry.checked
    def step(state: optax.OptState, x: Float[jax.Array, "3"]):
        return state

    assert step(1, jnp.ones(3)) == 1
    with pytest.raises(curry.HandoffError):
        step(1, jnp.ones(4))
