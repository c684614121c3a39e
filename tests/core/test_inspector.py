import pytest

from curry_core.finding import Finding
from curry_core.handoff.inspector import Inspection, OutOfOrder, Trial
from curry_core.source import Location

LINES = ["h = embed(x)", "y = conv(h)"]
PIN = 'curry.handoff("h", h, shape="b 16 t")'


def row(tag, status, expects="shape"):
    return {"tag": tag, "status": status, "expects": expects, "triple": "(1,)", "at": "train.py:2"}


@pytest.fixture
def trial(tmp_path):
    (file := tmp_path / "train.py").write_text("\n".join(LINES))

    def make(error=None, declared=(), lines=LINES, found=()):
        at, noticed = Location(str(file), 1), Location(str(file), 2)
        crash = error and Finding(
            "", "", at, evidence=(error,), detail="H1", noticed_at=noticed, survey=(*declared, *found)
        )
        return Trial(crash, bool(error), list(declared), {"train.py": lines})

    return make


@pytest.fixture
def predicted(trial):
    inspection = Inspection(["train.py"])
    inspection.advance(trial("boom"))
    inspection.predict("h", "H1")
    return inspection


def test_a_pin_before_the_prediction_is_refused(trial):
    inspection = Inspection(["train.py"])
    inspection.advance(trial("boom"))
    with pytest.raises(OutOfOrder, match="predict first"):
        inspection.advance(trial("boom", [row("h", "matching")]))


def test_two_pins_are_refused_even_if_only_the_first_ran(predicted, trial):
    with pytest.raises(OutOfOrder, match="one pin a run"):
        predicted.advance(trial("pin", [row("h", "diverged")], [*LINES, PIN, PIN]))


def test_another_crash_begins_a_new_survey(predicted, trial):
    predicted.advance(trial("other", [row("h", "matching")]))
    assert (predicted.outcome, predicted.stage, predicted.prediction) == ("moved", "surveyed", [])


@pytest.mark.parametrize(
    ("declared", "lines", "reason"),
    [
        ([row("h", "matching"), row("y", "UNKNOWN", None)], ["h = embed(x).mT", PIN, LINES[1]], "UNKNOWN"),
        ([row("h", "matching")], [LINES[0], PIN, "y = conv(h.mT)"], "only the crash line"),
        ([], ["h = embed(x).mT", LINES[1]], "no pin"),
    ],
)
def test_green_runs_alone_give_no_verdict(predicted, trial, declared, lines, reason):
    for _ in range(3):
        assert reason in predicted.advance(trial(None, declared, lines))[-1]
    assert predicted.verdict is None


def test_a_green_survey_with_a_crash_clears_the_tensors(predicted, trial):
    said = predicted.advance(trial("boom", [row("h", "matching")], found=[row("embed", "matching")]))
    assert "curry watch" in said[-2] and predicted.held is False
