import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import curry_train as curry
from curry_core.preflight import asserts

DATA = np.random.default_rng(0).normal(3, 2, size=(300, 5))


def codes(train, validation, **more):
    result = curry.run_preflight(
        train_pipeline=train, val_pipeline=validation, asserts=["no_leak_in_data_pipeline"], **more
    )
    assert not result.skipped
    return [error.code for error in result]


def test_overlap_and_how_much_was_looked_at():
    assert codes(DATA[:200], DATA[200:]) == []
    with pytest.raises(curry.PreflightError, match=r"(?s)1 of 101 .* all 200 training"):
        curry.assert_no_leak_in_data_pipeline(DATA[:200], DATA[199:])


def test_small_discrete_samples_repeat_by_chance():
    bits = np.random.default_rng(0).integers(2, size=(900, 8))
    assert codes(bits[:700], bits[700:]) == []


def test_data_normalised_before_the_split():
    whole, own = ((DATA - part.mean(0)) / part.std(0) for part in (DATA, DATA[:200]))
    assert (codes(whole[:200], whole[200:]), codes(own[:200], own[200:])) == (["fitted-before-split"], [])


class Centring:
    def get_params(self, deep):
        return {}

    def fit(self, x):
        self.median_ = np.median(x, 0)
        return self

    def transform(self, x):
        return x - self.median_


class Rows(SimpleNamespace):
    def __iter__(self):
        return iter(self.fitted.transform(self.raw))


@pytest.mark.parametrize(("rows", "expected"), [(300, ["fitted-before-split"]), (200, [])])
def test_a_transformer_at_hand_is_refitted(rows, expected):
    fitted = Centring().fit(DATA[:rows])
    assert codes(Rows(raw=DATA[:200], fitted=fitted), Rows(raw=DATA[200:], fitted=fitted)) == expected


def test_a_one_shot_iterator_is_not_used_up_unasked():
    stream = iter(DATA)
    with pytest.warns(curry.PreflightSkipped, match="one-shot"):
        curry.assert_no_leak_in_data_pipeline(stream, DATA)
    assert codes(stream, DATA[:1], consume=True) == ["train-validation-overlap"]


def test_an_endless_pipeline_ends(monkeypatch):
    monkeypatch.setattr(asserts, "SECONDS_A_SPLIT", 0.2)
    endless = lambda: (np.random.default_rng(i).normal(size=5) for i in itertools.count(1))
    with warnings.catch_warnings(action="error"):
        assert codes(endless, DATA) == []
