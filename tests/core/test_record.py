import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import curry_train as curry
from curry_core.health.schedule import next_sample
from curry_core.record.reader import read_record
from curry_train.report.html import render_page
from simulated import write_record

FIXTURE = Path(__file__).with_name("record_format_1")
(FILE,) = FIXTURE.glob("*.jsonl")


def codes(folder, **more):
    return [finding.code for finding in curry.diagnose(folder, **more) if finding.severity != "note"]


def test_a_record_of_format_1_opens_whole():
    (attempt,) = read_record(FIXTURE)
    assert ([layer.name for layer in attempt.layers], len(attempt.samples)) == (
        ["layers.0", "layers.1", "layers.2"],
        16,
    )
    assert codes(FIXTURE) == ["DEAD"]


def test_it_can_be_judged_again_at_other_thresholds():
    assert "DEAD" not in codes(FIXTURE, thresholds=curry.Thresholds(dead_share=1.5))


def test_a_torn_last_line_is_tolerated(tmp_path):
    (tmp_path / FILE.name).write_bytes(FILE.read_bytes()[:-40])
    assert codes(tmp_path) == ["DEAD"]


@pytest.mark.parametrize(
    ("old", "new", "message"), [(b'record":1', b'record":2', "newer curry"), (b'"step":3', b"\0\0", "damaged at line")]
)
def test_a_newer_or_damaged_record_gets_a_clear_message(old, new, message, tmp_path):
    (tmp_path / FILE.name).write_bytes(FILE.read_bytes().replace(old, new))
    with pytest.raises(curry.RecordError, match=message):
        curry.diagnose(tmp_path)


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.integers(0, 2500),
    st.integers(0, 9),
    st.sampled_from([b"", b"null", b"-1", b"1e99", b'"x"', b"[]", b"{}", b"\n", b"9"]),
)
def test_any_damage_is_read_or_refused(tmp_path, start, length, patch):
    data = FILE.read_bytes()
    (tmp_path / FILE.name).write_bytes(data[:start] + patch + data[start + length :])
    try:
        assert "<html" in render_page(curry.diagnose(tmp_path).report, read_record(tmp_path))
    except curry.RecordError as error:
        assert FILE.name in str(error)


def test_a_second_run_in_a_folder_overwrites_nothing(tmp_path):
    shutil.copy(FILE, tmp_path)
    write_record(tmp_path, layers=2, steps=20)
    assert (tmp_path / FILE.name).read_bytes() == FILE.read_bytes()
    assert [attempt.number for attempt in read_record(tmp_path)] == [1, 2]


def test_1024_ranks_merge_and_the_failing_one_is_named(tmp_path):
    write_record(tmp_path, layers=4, steps=10, ranks=1024, failing_rank=700)
    (finding,) = [finding for finding in curry.diagnose(tmp_path) if finding.code == "NAN"]
    assert finding.ranks == (700,)


def test_a_full_disk_stops_only_the_recording(tmp_path, capsys):
    from curry_core.record.writer import Writer

    writer = Writer(tmp_path, 0, "")
    writer._file.close()
    with open("/dev/full", "wb", buffering=0) as writer._file:
        writer.write({"unseen": {}})
        writer.write({"unseen": {}})
    assert capsys.readouterr().err.count("training goes on") == 1


@pytest.mark.parametrize("period", [2, 3, 4, 5, 8, 10])
def test_samples_are_never_in_step_with_a_short_period(period):
    steps = [5000]
    while steps[-1] < 60_000:
        steps.append(next_sample(steps[-1]))
    assert len({step % period for step in steps}) == period
