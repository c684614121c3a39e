import os
import shutil
from pathlib import Path

import pytest

import curry_train as curry
from curry_core.finding import Finding, Report, Severity
from curry_core.record.reader import read_record
from curry_core.source import Location
from curry_train.report import ci, reference, terminal
from curry_train.report.html import render_page
from simulated import write_record

MARKUP = "</script><img src=x onerror=alert(1)>"
REPORT = Report(
    [Finding("50%\n::error::x \x1b[2J", "fix", Location("a,b é.py", 3), code="gradient-cut", severity=Severity.ERROR)]
)


def test_users_text_stays_text():
    assert "\x1b" not in terminal.render(REPORT)
    assert ci.github(REPORT).startswith("::error file=a%2Cb é.py,line=3,title=curry gradient-cut::50%25%0A::error::x")


def test_sarif_places_a_finding():
    (result,) = ci.sarif(REPORT)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%2Cb%20%C3%A9.py"},
        "region": {"startLine": 3},
    }


def test_flags_have_their_words():
    assert len(curry.Flag) == 16
    assert (curry.Flag.DEAD.name, curry.Flag.DEAD.family) == ("DEAD", "activation")
    assert str(Finding("", "", code="DEAD_CHANNELS", detail=12)) == "DEAD_CHANNELS(12)"


@pytest.mark.parametrize(("name", "pages"), [("rules", reference.rule_pages), ("flags", reference.flag_pages)])
def test_the_reference_is_up_to_date(name, pages):
    assert (Path(__file__).parents[2] / "docs" / f"{name}.md").read_text() == reference.as_markdown(
        name.title(), pages()
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_works_in_a_real_browser(scheme, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or os.environ.get("CHROMIUM")):
        pytest.skip("needs Chromium")
    write_record(tmp_path, layers=1000, steps=300, prefix=MARKUP)
    (file := tmp_path / "report.html").write_text(
        render_page(curry.diagnose(tmp_path).report, read_record(tmp_path)), encoding="utf-8"
    )
    with playwright.sync_playwright() as tool:
        page = tool.chromium.launch(executable_path=chromium).new_page(color_scheme=scheme)
        trouble = []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
        page.goto(file.as_uri())
        box = page.locator("#map").bounding_box()
        page.locator("#map").click(position={"x": 400, "y": box["height"] * 3.5 / 1000})
        assert (page.input_value("#layer"), page.locator("#history polyline").count()) == (f"{MARKUP}3", 4)
        assert (page.locator("img").count(), trouble) == (0, [])
