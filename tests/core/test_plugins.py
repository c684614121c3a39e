"""The core is neutral: a third backend and another package's rule, registered from outside."""

import subprocess
import sys

import numpy as np
import pytest

import curry_train as curry
from curry_core.handoff.triple import Triple
from curry_core.plugins import manager
from curry_core.preflight.facts import Parameter
from curry_core.preflight.passes import Pass
from curry_core.trace import Kind, Op, Value


class ToyModel(list):
    """The kinds of its operations, in order."""


class ToyBackend:
    name = "toy"
    to_numpy = staticmethod(np.asarray)

    @curry.hookimpl
    def curry_backend(self):
        return self

    def owns_array(self, value):
        return False

    def owns_model(self, model):
        return isinstance(model, ToyModel)

    def overfit(self, setup, steps):
        raise curry.Skip("toys don't train")

    def probe(self, setup, facts):
        facts.parameters.append(weight := Parameter("w", (4, 4)))
        value, ops = Value(Triple((4, 4), "float32"), parameter=weight, weighted=True, learns=True), []
        for kind in setup.model:
            ops.append(Op(kind, kind.value, (value,), None))
            value = ops[-1].add_output(value.triple, value.learns and kind is not Kind.CUT)
        weight.nonzero_gradient = value.learns
        facts.passes.append(Pass(ops, value, loss_value=1.0))


@curry.rule("no-tanh")
def no_tanh(facts):
    """This team doesn't like tanh."""
    return [curry.Finding("tanh", "use something else") for op in facts.training()[0].ops if op.kind is Kind.TANH]


@curry.rule("broken")
def broken(facts):
    raise ZeroDivisionError


class ToyRules:
    @curry.hookimpl
    def curry_rules(self):
        return [broken, no_tanh]


@pytest.fixture(autouse=True)
def plugins():
    names = [manager.register(plugin) for plugin in (ToyBackend(), ToyRules())]
    yield
    for name in names:
        manager.unregister(name=name)


@pytest.mark.parametrize(
    ("kind", "codes"), [(Kind.COPY, []), (Kind.SOFTMAX, ["softmax-before-cross-entropy"]), (Kind.CUT, ["gradient-cut"])]
)
def test_the_same_rules_judge_a_third_backend(kind, codes):
    assert [error.code for error in curry.run_preflight(ToyModel([Kind.MATMUL, kind, Kind.CROSS_ENTROPY]))] == codes


def test_a_rule_that_raises_is_skipped_and_the_rest_run():
    result = curry.run_preflight(ToyModel([Kind.TANH, Kind.MATMUL]))
    assert [error.code for error in result] == ["no-tanh"]
    assert "ZeroDivisionError" in next(check.reason for check in result.report.checks if check.name == "broken")


def test_a_model_that_no_backend_knows_is_skipped():
    with pytest.warns(curry.PreflightSkipped, match="no backend probes a str"):
        curry.assert_train_eval_mode_clean("model")


@pytest.mark.parametrize(
    "module", ["curry_train", "curry_train.cli", "curry_train.integrations.pytest_plugin", "curry_core.script.boot"]
)
def test_importing_pulls_in_no_framework(module):
    code = f"import sys, {module}; print(*sorted({{'torch', 'jax', 'numpy', 'jaxtyping'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
