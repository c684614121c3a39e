import pytest
from click.testing import CliRunner

from curry_core.config import ConfigError, load_config
from curry_train.cli import main

TEXT = '[tool.curry]\nignore = ["unused-layer", "DEAD"]\n[tool.curry.thresholds]\ndead_share = 0.5\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    return lambda data: (tmp_path / "pyproject.toml").write_bytes(data) and load_config()


@pytest.mark.parametrize(
    "data", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")], ids=["clean", "windows"]
)
def test_a_file_in_a_folder_above_is_read(load, data):
    config = load(data)
    assert (config.enables("DEAD"), config.enables("NAN"), config.thresholds.dead_share) == (False, True, 0.5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.replace("ignore", "ingore").encode(), "did you mean 'ignore'"),
        (TEXT.replace("unused-layer", "unused_layers").encode(), "did you mean 'unused-layer'"),
        (TEXT.replace("0.5", '"0,5"').encode(), "must be a positive number"),
        (b'[tool.curry]\nignore = "DEAD"', "must be a list"),
        (b"[tool.curry.groups.fc]\na = [3]", "first channel"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (TEXT.replace("= ", "=\xa0").encode(), "no-break space"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (1 << 21), "limit of 1 MiB"),
    ],
    ids=range(9),
)
def test_a_fault_is_named(load, data, message):
    with pytest.raises(ConfigError, match=message):
        load(data)


def test_rules_and_explain():
    assert "gradient-cut" in CliRunner().invoke(main, ["rules"]).output
    assert "Bad:" in CliRunner().invoke(main, ["explain", "gradient-cut"]).output
    refused = CliRunner().invoke(main, ["explain", "dead"])
    assert (refused.exit_code, "did you mean 'DEAD'" in refused.output) == (2, True)
