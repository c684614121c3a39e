"""Every flag fires in a real run on every backend, and not in its twin."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import curry_train as curry
from curry_core.record.reader import read_record
from recipes import HEALTHY, SICK, TRAINERS, TWINS, batches_of, weights_of


@pytest.fixture(params=TRAINERS)
def backend(request):
    pytest.importorskip(request.param)
    return request.param


@cache
def healthy_report(backend):
    return TRAINERS[backend](HEALTHY)[0].report()


@pytest.mark.parametrize("flag", curry.Flag.__members__)
def test_each_flag_fires_and_its_twin_is_quiet(backend, flag, tmp_path):
    run, _ = TRAINERS[backend](SICK[flag], record=tmp_path)
    assert flag in [finding.code for finding in run.flags]
    assert flag in [finding.code for finding in curry.diagnose(tmp_path)]
    twin = healthy_report(backend) if TWINS[flag] is HEALTHY else TRAINERS[backend](TWINS[flag])[0].report()
    assert [f.code for f in twin.findings if f.severity != "note" or f.code == flag] == []
    assert flag == "VANISHING" or {check.name: check.status for check in twin.checks}[flag] in (
        "passed",
        "skipped" * (flag == "SATURATED"),
    )


def test_nan_names_its_exact_step_and_nothing_after(backend):
    (finding,) = [f for f in TRAINERS[backend](SICK["NAN"])[0].flags if f.severity != "note"]
    assert (finding.code, finding.steps, finding.severity) == ("NAN", (57, 57), "error")


def test_watching_changes_no_bit(backend):
    _, watched = TRAINERS[backend](HEALTHY, every=3)
    _, plain = TRAINERS[backend](HEALTHY, watch=lambda *_, **__: nullcontext())
    assert [w.tobytes() for w in watched] == [w.tobytes() for w in plain]


def test_statistics_agree_with_numpy(backend, tmp_path):
    recipe = replace(HEALTHY, depth=2, optimizer="sgd", rate=0.1, steps=2)
    TRAINERS[backend](recipe, record=tmp_path)
    (w1, _), (w2, _) = weights_of(recipe)
    image, audio, y = next(batches_of(recipe))
    hidden = np.maximum(np.concatenate([image, audio], 1) @ w1, 0)
    gradient = hidden.T @ (2 * (hidden @ w2 - y) / y.size)
    sample = read_record(tmp_path)[0].samples[0]
    assert sample.loss == pytest.approx(((hidden @ w2 - y) ** 2).mean(), rel=1e-4)
    assert sample.columns["weight_sq"] == pytest.approx([(w1**2).sum(), (w2**2).sum()], rel=1e-4)
    assert sample.columns["gradient_sq"][1] == pytest.approx((gradient**2).sum(), rel=1e-4)
    assert sample.columns["update_sq"][1] == pytest.approx(0.01 * (gradient**2).sum(), rel=1e-3)
    assert sample.columns["quiet"][0] / sample.columns["rows"][0] == pytest.approx((hidden == 0).mean(), rel=1e-4)


def test_a_flag_calls_the_users_function_once_and_can_stop_the_run(backend):
    seen = []
    with pytest.raises(curry.FlagRaised, match="DEAD"):
        TRAINERS[backend](SICK["DEAD"], on_flag=seen.append, stop_on=curry.Flag.DEAD)
    assert [finding.code for finding in seen].count("DEAD") == 1


def test_a_record_that_cannot_be_written_does_not_stop_training(backend, tmp_path, capsys):
    (tmp_path / "file").touch()
    run, _ = TRAINERS[backend](SICK["DEAD"], record=tmp_path / "file" / "record")
    assert run.step == 30
    assert "training goes on" in capsys.readouterr().err
