"""Fails when a private JAX name moves."""

import jax
import jax.numpy as jnp

from curry_jax import private


def test_the_tracing_state():
    seen = []
    jax.vmap(
        lambda x: seen.append((private.is_eager(), private.is_unbatched_eager(), private.unbatched(x).shape)) or x
    )(jnp.ones(3))
    jax.jit(lambda x: seen.append((private.is_unbatched_eager(), private.is_of_current_trace(x))) or x)(1.0)
    jax.pmap(lambda x: seen.append(private.named_axes()) or x, "d")(jnp.ones(1))
    assert (private.is_eager(), seen) == (True, [(False, True, (3,)), (False, True), {"d": 1}])


def test_equations_have_frames_and_can_be_bound_again():
    (eqn,) = jax.make_jaxpr(lambda x: jax.nn.relu(x))(1.0).eqns
    assert __file__ in [code.co_filename for code, _ in private.frames_of(eqn)]
    assert private.bind(eqn, [jnp.float32(-2)], True) == [0]


def test_a_scans_carries():
    scan = jax.make_jaxpr(lambda x, k: jax.lax.scan(lambda c, y: (c + y * k, c), jnp.zeros(()), x))(jnp.ones(3), 1.0)
    assert private.carries_of(scan.eqns[-1]) == range(1, 2)


def test_emit_reports_once_under_vmap_and_grad():
    seen = []

    def loss(x):
        private.emit(lambda value: seen.append(float(value)), [x])
        return x * x

    jax.jit(jax.vmap(jax.grad(loss)))(jnp.arange(3.0, 9.0))
    jax.effects_barrier()
    assert seen == [3]
