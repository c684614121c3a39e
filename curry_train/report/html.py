"""Findings and a record as one self-contained page."""

import base64
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from curry_core.finding import Report
from curry_core.health.flags import Flag
from curry_core.health.window import table
from curry_core.record.schema import Attempt, Sample
from curry_train.report.terminal import ranks_text, tally

MAX_COLUMNS = 160
MAX_CELLS = 400_000
LOG_RANGE = (-12, 6)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {"tally": tally, "ranks_text": ranks_text}
    return environment


def render_fragment(report: Report) -> str:
    return _templates().get_template("fragment.html").render(report=report.sorted())


def render_page(report: Report, attempts: list[Attempt] | None = None) -> str:
    latest = next((attempt for attempt in reversed(attempts or []) if attempt.samples), None)
    charts = _charts(latest, report, len(attempts or [])) if latest else None
    return _templates().get_template("page.html").render(report=report.sorted(), charts=charts)


def _bytes(values: np.ndarray, logarithmic: bool = True) -> str:
    """A byte a cell, 0 for "not measured": a thousand layers' histories then fit in a page."""
    low, high = LOG_RANGE if logarithmic else (0, 1)
    scaled = ((np.log10(values) if logarithmic else values) - low) / (high - low)
    cells = np.where(np.isnan(scaled), 0, 1 + np.clip(np.nan_to_num(scaled), 0, 1) * 254).round()
    return base64.b64encode(cells.astype(np.uint8).tobytes()).decode()


def _charts(attempt: Attempt, report: Report, attempts: int) -> dict[str, Any]:
    order = sorted(range(len(attempt.layers)), key=lambda i: (attempt.layers[i].model, attempt.layers[i].depth))
    count = min(len(attempt.samples), MAX_COLUMNS, max(8, MAX_CELLS // max(1, len(order))))
    picked: list[Sample] = [
        attempt.samples[i] for i in np.linspace(0, len(attempt.samples) - 1, count).round().astype(int)
    ]

    def column(name: str) -> np.ndarray:
        return table(picked, name, len(order))[:, order]

    names = [attempt.layers[index].name for index in order]
    rows = {name: row for row, name in enumerate(names)}
    with np.errstate(all="ignore"):
        series = {
            "gradient": _bytes(np.sqrt(column("gradient_sq"))),
            "update": _bytes(np.sqrt(column("update_sq") / column("block_sq"))),
            "weight": _bytes(np.sqrt(column("weight_sq"))),
            "inactive": _bytes(np.fmax(column("quiet"), column("saturated")) / column("rows"), logarithmic=False),
        }
    own = [
        f
        for f in report.findings
        if f.code in Flag.__members__ and (attempts < 2 or f"in attempt {attempt.number}" in f.evidence)
    ]
    return {
        "steps": [sample.step for sample in picked],
        "loss": [sample.loss if sample.loss is not None and np.isfinite(sample.loss) else None for sample in picked],
        "layers": names,
        "series": series,
        "logRange": LOG_RANGE,
        "flags": [
            {"name": str(f), "family": Flag[f.code].family, "row": rows.get(f.where or ""), "steps": f.steps}
            for f in own
        ],
    }
