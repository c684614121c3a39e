import pytest

from curry_core.record.reader import read_record
from running import assert_one_finding, curry, edited

LINEN = """
import jax, jax.numpy as jnp, numpy as np, optax
from flax import linen as nn

rng = np.random.default_rng(0)
ids = rng.integers(50, size=(900, 5))
labels = ids[:, 0] % 4

class Net(nn.Module):
    @nn.compact
    def __call__(self, ids, train):
        h = nn.Embed(50, 16)(ids).mean(1)
        h = nn.BatchNorm(use_running_average=not train)(h)
        h = nn.Dropout(0.2, deterministic=not train)(h)
        return nn.Dense(4)(h)

def loss_fn(params, stats, x, y, key, train):
    logits, new = Net().apply({"params": params, **stats}, x, train, rngs={"dropout": key}, mutable=["batch_stats"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

@jax.jit
def step(params, stats, state, x, y, key):
    grads, new_stats = jax.grad(loss_fn, has_aux=True)(params, stats, x, y, key, True)
    updates, new_state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), new_stats, new_state

validate = jax.jit(lambda *args: loss_fn(*args, False)[0])
key = jax.random.key(0)
stats = Net().init(key, ids[:2], False)
params = stats.pop("params")
tx = optax.adam(1e-2)
state = tx.init(params)
for epoch in range(9):
    for rows in rng.permutation(320).reshape(-1, 32):
        key, own = jax.random.split(key)
        params, stats, state = step(params, stats, state, ids[rows], labels[rows], own)
    validate(params, stats, ids[800:], labels[800:], key)
"""
NNX = """
import optax, numpy as np
from flax import nnx

rngs, rng = nnx.Rngs(0), np.random.default_rng(0)
model = nnx.Dict(body=nnx.Linear(6, 8, rngs=rngs), head=nnx.Linear(8, 1, rngs=rngs))
chosen = nnx.Any(nnx.PathContains("body"), nnx.PathContains("head"))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=chosen)

@nnx.jit
def step(model, optimizer, x):
    loss_fn = lambda m: ((m["head"](nnx.tanh(m["body"](x)))[:, 0] - x.sum(1)) ** 2).mean()
    optimizer.update(model, nnx.grad(loss_fn, argnums=nnx.DiffState(0, chosen))(model))

for _ in range(99):
    step(model, optimizer, rng.normal(size=(16, 6)).astype("f"))
"""
DEVICES = """
import functools, jax, numpy as np, optax
jax.config.update("jax_num_cpu_devices", 2)
rng, tx = np.random.default_rng(0), optax.sgd(0.1)

@functools.partial(jax.pmap, axis_name="d")
def step(w, x):
    grads = jax.grad(lambda w: ((x @ w - x[:, :2]) ** 2).mean())(w)
    grads = jax.lax.pmean(grads, "d")
    return w + tx.update(grads, tx.init(w))[0]

w = np.stack([rng.normal(size=(6, 2)).astype("f")] * 2)
for _ in range(60):
    w = step(w, rng.normal(size=(2, 16, 6)).astype("f"))
"""
ATTENTION = """
import jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx

rng, tx, keys = np.random.default_rng(0), optax.adam(1e-2), jax.random.split(jax.random.key(0), 3)
params = [jax.random.normal(keys[i], (12, 12)) / 4 for i in range(3)]
state, val_loss = tx.init(params), nnx.metrics.Average()

def loss_fn(params, x, y):
    q, k, v = ((x @ w).reshape(16, 10, 3, 4).transpose(0, 2, 1, 3) for w in params)
    weights = jax.nn.softmax(jnp.einsum("bhqd,bhkd->bhqk", q, k), -1)
    logits = jnp.einsum("bhqk,bhkd->bhqd", weights, v).mean((1, 2))
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

@jax.jit
def step(params, state, x, y):
    updates, state = tx.update(jax.grad(loss_fn)(params, x, y), state)
    return optax.apply_updates(params, updates), state

def batch():
    return rng.normal(size=(16, 10, 12)).astype("f"), rng.integers(4, size=16)

validate = jax.jit(loss_fn)
for epoch in range(9):
    for _ in range(30):
        params, state = step(params, state, *batch())
    val_loss.update(values=validate(params, *batch()))
    print(val_loss.compute())
    val_loss.reset()
"""
PADDED = """
import jax, numpy as np
from flax import linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, ids):
        mask = (ids != 0)[:, None, None]
        return nn.Dense(1)(nn.MultiHeadAttention(2)(nn.Embed(20, 8)(ids), mask=mask)[:, 0])[:, 0]

@jax.jit
def step(params, ids):
    grads = jax.grad(lambda p: ((Net().apply(p, ids) - ids[:, 0] % 2) ** 2).mean())(params)
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

rng = np.random.default_rng(0)
params = Net().init(jax.random.key(0), np.ones((1, 9), int))
for _ in range(99):
    params = step(params, rng.integers(1, 20, (12, 9)) * (np.arange(9) < rng.integers(3, 8, (12, 1))))
"""
APPLY, ADAM = "apply_updates(params, updates)", "optax.adam(1e-2)"
DECAY_LAST = "optax.chain(optax.adam(1e-2), optax.add_decayed_weights(0.1))"
FAULTS = [
    ("updates-discarded", "= step(", LINEN, "params, stats, state = step", "_, stats, state = step"),
    ("state-discarded", "tx.update", LINEN, "new_stats, new_state\n", "new_stats, state\n"),
    ("state-discarded", "jax.grad", LINEN, "new_stats, new_state\n", "stats, new_state\n"),
    ("random-key-reused", "Dropout", LINEN, "labels[rows], own)", "labels[rows], jax.random.key(1))"),
    ("raw-gradients-applied", "apply_updates", LINEN, APPLY, "apply_updates(params, grads)"),
    ("update-climbs-loss", "tx =", LINEN, ADAM, "optax.chain(optax.scale_by_adam(), optax.scale(1e-2))"),
    ("update-climbs-loss", "tx =", LINEN, ADAM, DECAY_LAST),
    (
        "gradient-cut",
        "lambda",
        LINEN,
        "jax.grad(loss_fn, has_aux=True)(params, stats, x, y, key, True)",
        "jax.grad(lambda p: loss_fn(params, stats, x, y, key, True), has_aux=True)(params)",
    ),
    ("validation-in-training-mode", "validate(", LINEN, "*args, False", "*args, True"),
    (
        "training-in-eval-mode",
        "Net().apply",
        LINEN,
        "deterministic=not train",
        "deterministic=True",
        "use_running_average=not train",
        "use_running_average=True",
    ),
    ("index-out-of-range", "Embed", LINEN, "Embed(50", "Embed(40"),
    (
        "initial-loss",
        "Dense",
        LINEN,
        "nn.Dense(4)",
        "nn.Dense(4, kernel_init=nn.initializers.normal(9))",
        "_with_integer_labels(logits, y)",
        "(logits, nn.one_hot(y, 4))",
    ),
    ("wrong-dimension", "mean(0)", LINEN, ".mean(1)", ".mean(0)"),
    ("random-key-reused", "params = [", ATTENTION, "keys[i]", "keys[0]"),
    ("reshape-swaps-axes", "q, k, v", ATTENTION, "(16, 10, 3, 4).transpose(0, 2, 1, 3)", "(16, 3, 10, 4)"),
    ("softmax-wrong-axis", "weights =", ATTENTION, "k), -1)", "k), -2)"),
    ("index-out-of-range", "integer_labels", ATTENTION, "size=16)", "size=16) - 1"),
    ("loss-sign", "integer_labels", ATTENTION, "return optax.soft", "return -optax.soft"),
    ("metric-never-reset", "compute", ATTENTION, "    val_loss.reset()\n", ""),
    ("padding-mask-inverted", "mask =", PADDED, "ids != 0", "ids == 0"),
    ("filter-matches-nothing", "bdoy", NNX, 'Contains("body")', 'Contains("bdoy")'),
    ("replicas-drift", "jax.grad", DEVICES, '    grads = jax.lax.pmean(grads, "d")\n', ""),
    ("gradients-summed", "psum", DEVICES, "pmean", "psum"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[0])
def test_a_fault_gives_one_finding_on_its_line(fault, tmp_path):
    assert_one_finding(tmp_path, *fault)


@pytest.mark.parametrize("script", [LINEN, NNX, DEVICES, ATTENTION, PADDED], ids=range(5))
def test_the_healthy_twin_passes_the_same_rules(script, tmp_path):
    ran = curry(tmp_path, "check", source=script)
    assert (ran.status, ran.codes) == (0, []), ran.output
    rules = {code for code, _, own, *_ in FAULTS if own is script and code != "wrong-dimension"}
    assert {code: ran.status_of(code) for code in rules} == dict.fromkeys(rules, "passed")
    watched = curry(tmp_path, "watch")
    assert (watched.codes, watched.status_of("STALLED")) == ([], "passed"), watched.output


PLAIN = """
import jax, jax.numpy as jnp

def step(w, key):
    x = jax.random.normal(key, (16, 6))
    return w - 0.1 * jax.grad(lambda w: ((x @ w - x[:, :2]) ** 2).mean())(w)

w, key = jnp.ones((6, 2)).at[0, 0].set(2), jax.random.key(0)
"""


def test_a_binary_cross_entropy_by_hand(tmp_path):
    likelihood = "-((x > 0) * jax.nn.log_sigmoid(OUT) + (x <= 0) * jax.nn.log_sigmoid(-OUT)).mean()"
    source = f"""
        import jax, numpy as np
        rng = np.random.default_rng(0)
        w, slope = rng.normal(size=(6, 6)).astype("f") / 3, jax.jit(jax.grad(lambda w, x: {likelihood}))
        for _ in range(99):
            w -= 0.1 * slope(w, rng.normal(size=(16, 6)).astype("f"))
    """
    assert curry(tmp_path, "check", source=source.replace("OUT", "(x @ w)")).codes == []
    assert curry(tmp_path, "check", source=source.replace("OUT", "jax.nn.sigmoid(x @ w)")).codes == ["wrong-loss-input"]


def test_a_scan_over_the_whole_run_is_broken_off(tmp_path):
    source = (
        PLAIN + "jax.lax.fori_loop(0, 10**9, lambda i, w: step(w, jax.random.fold_in(key, i)), w)\nprint('PUBLISHED')"
    )
    ran = curry(tmp_path, "check", source=source)
    assert (ran.status, "PUBLISHED" in ran.output, "Traceback" in ran.output) == (0, False, False), ran.output


def test_a_loss_that_cannot_be_traced_still_runs_and_is_skipped(tmp_path):
    source = (
        edited(PLAIN, "** 2).mean())", "** 2).mean() if w.sum() > -99 else 0.0)")
        + "for k in jax.random.split(key, 50):\n    print('STEP')\n    w = step(w, k)"
    )
    ran = curry(tmp_path, "check", "--steps", "5", "train.py", source=source)
    assert (ran.status, ran.status_of("gradient-cut")) == (0, "skipped"), ran.output
    assert "checked 5 steps" in ran.report["summary"]


def test_orbax_writes_nothing(tmp_path):
    save = (
        "import os, orbax.checkpoint as ocp\nsaver = ocp.StandardCheckpointer()\nfor "
        "k in jax.random.split(key, 50):\n    w = step(w, k)\n"
    )
    ran = curry(
        tmp_path, "check", source=PLAIN + save + "    saver.save(os.path.abspath('saved'), {'w': w}, force=True)"
    )
    assert (ran.status, [path.name for path in tmp_path.iterdir()]) == (0, ["train.py"]), ran.output


def test_a_twin_step_is_traced_once(tmp_path):
    pytest.importorskip("equinox")
    loop = "\nfor k in jax.random.split(key, 30):\n    w = f(w, k, jax.nn.relu, 3)"
    source = PLAIN + "import equinox\nf = equinox.filter_jit(lambda w, k, *_: print('TRACED') or step(w, k))" + loop
    assert curry(tmp_path, "watch", source=source).output.count("TRACED") == 2


def test_a_twin_step_does_not_repeat_the_scripts_callbacks(tmp_path):
    source = PLAIN + (
        "f = jax.jit(lambda w, k: (jax.debug.print('ONCE'), step(w, k))[1], "
        "donate_argnums=0)\nfor k in jax.random.split(key, 9):\n    w = f(w, k)"
    )
    ran = curry(tmp_path, "watch", source=source)
    assert (ran.output.count("ONCE"), ran.status_of("NAN")) == (9, "passed"), ran.output


def test_sharded_statistics_equal_those_of_one_device(tmp_path):
    source = """
        import sys, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[: int(sys.argv[1])], "d")
        rng, rows = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P("d"))
        w, x = (jax.device_put(rng.normal(size=(8, 8)).astype("f"), rows) for _ in range(2))
        step = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: (jax.nn.relu(x @ w) ** 2).mean())(w))
        for _ in range(4):
            w = step(w, x)
    """
    for count in "12":
        curry(tmp_path, "watch", "--record", count, "train.py", count, source=source)
    one, two = (read_record(tmp_path / count)[0].samples[0].columns for count in "12")
    for name in ("weight_sq", "gradient_sq", "update_sq", "quiet"):
        assert two[name] == pytest.approx(one[name], rel=1e-4)
