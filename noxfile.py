"""Every chore. `nox` alone runs lint, types and the test matrix; `nox -l` lists the rest."""

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

TORCH = ["torch==2.13.0"]
# Flax 0.12.12 can't import NNX beside JAX 0.12.2.
JAX = ["jax<0.12.2", "flax", "optax", "equinox"]
TRAINERS = ["lightning", "transformers", "accelerate", "tensorboard", "scikit-learn", "ipython", "playwright"]
PEERS = ["beartype", "chex", "dltype", "lightning", "monitorch", "somatize", "torchtest2", "traincheck", "wandb"]
TEST = nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), "test")
QUICK = ["tests/core", "tests/conformance", "tests/test_examples.py"]

# What each environment installs, and runs. The tests that start many processes run once, with both frameworks.
MATRIX = {
    "core": ([], ["tests/core"]),
    "torch": (TORCH, QUICK[1:]),
    "jax": (JAX, QUICK[1:]),
    "both": (TORCH + JAX + TRAINERS, ["tests"]),
}
# The ends of the declared ranges.
EDGES = {
    "oldest-torch": ("3.11", ["torch==2.9.1"]),
    "newest-torch": ("3.11", ["torch"]),
    "oldest-jax": ("3.11", ["jax==0.8.1", "flax==0.12.1", "optax==0.2.6"]),
    "newest-jax": ("3.13", JAX),
}


def run_tests(session, packages, paths):
    session.install(*packages, *TEST, "-e", ".")
    session.run("pytest", "-q", "-n", "2", *(session.posargs or paths))


@nox.session
def lint(session):
    """ruff on all code, and the direction of imports."""
    session.install("ruff", "import-linter", "-e", ".")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": "backends:contracts"})


@nox.session
def types(session):
    """mypy on the source."""
    session.install("mypy", "types-psutil", "-e", ".")
    session.run("mypy")


@nox.session
@nox.parametrize("frameworks", list(MATRIX), ids=list(MATRIX))
def tests(session, frameworks):
    """The tests with no framework, each alone, and both."""
    run_tests(session, *MATRIX[frameworks])


@nox.session
@nox.parametrize(("python", "packages"), list(EDGES.values()), ids=list(EDGES))
def edges(session, packages):
    """The tests on the oldest and newest frameworks."""
    run_tests(session, packages, ["tests"])


@nox.session
def cuda(session):
    """The tests and the benchmark that need a GPU."""
    session.install("torch", *JAX, "jax[cuda13]", *PEERS, *TEST, "-e", ".")
    session.run(
        "pytest",
        "-q",
        "tests/on_gpu",
        "tests/on_jax",
        "tests/conformance",
        env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    session.run("python", "benchmarks/bench.py", "--device", "cuda", "check", "preflight", "watch", "watch_jax")


@nox.session
def bench(session):
    """Every interface beside its peers, in one run."""
    session.install(*TORCH, *JAX, *PEERS, "-e", ".")
    session.run("python", "benchmarks/bench.py", *session.posargs)


@nox.session
def calibrate(session):
    """The flags on held-out runs, and `curry check` on transformers' architectures."""
    session.install(*TORCH, "transformers", "-e", ".")
    session.run("python", "benchmarks/calibrate.py", "held-out")
    session.run("python", "benchmarks/architectures.py")


@nox.session
def docs(session):
    """Write docs/rules.md and docs/flags.md from the code."""
    session.install("-e", ".")
    session.run("python", "-m", "curry_train.report.reference", "docs")
