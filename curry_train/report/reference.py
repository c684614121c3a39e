"""The pages of rules and flags, for `curry explain` and the docs alike."""

import inspect
import sys
from pathlib import Path
from typing import NamedTuple

from curry_core.config import CRASH_CODES, refuse_unknown
from curry_core.health.flags import Flag
from curry_core.health.rules import RULES
from curry_core.preflight.rule import all_rules

_CRASHES = (
    "A tensor operation failed on a wrong dimension (H1).\n\nThe finding "
    "points upstream of the crash, at the line that gave "
    "the offending axis its size,\nor where the shapes left those of an earlier batch that passed.",
    "A tensor operation failed on a wrong device or dtype (H2).\n\nThe "
    "finding points at the line that introduced it. In JAX "
    "this covers donated buffers and\nleaked tracers; in a survey, an overflow of float16.",
    "The backward pass failed on its graph.\n\nThe finding points at the line that reuses a tensor from before an "
    "earlier backward pass,\nas a recurrent state that isn't detached does, or that overwrites one in place.",
)
_NON_FINITE = (
    "The loss or the gradients are {}.\n\nThe finding names the first "
    "step. What follows from it is not reported, and a step "
    "that\na loss scaler skips is no fault."
)
_NOTES = (Flag.IGNORED_CHANNELS, Flag.NARROWING, Flag.LOSING_PLASTICITY, Flag.SOLE_RELIANCE)


class Page(NamedTuple):
    code: str
    severity: str
    text: str


def rule_pages() -> list[Page]:
    rules = [Page(rule.code, rule.severity, rule.page) for rule in all_rules()]
    return sorted(rules + [Page(code, "error", text) for code, text in zip(CRASH_CODES, _CRASHES)])


def flag_pages() -> list[Page]:
    def page(flag: Flag) -> Page:
        text = (
            inspect.getdoc(RULES[flag])
            if flag in RULES
            else _NON_FINITE.format("NaN" if flag is Flag.NAN else "infinite")
        )
        severity = "note" if flag in _NOTES else "warning" if flag in RULES else "error"
        return Page(flag.name, severity, f"{text}\n\nFamily: {flag.family}. {flag.about}")

    return list(map(page, Flag))


def pages() -> list[Page]:
    return rule_pages() + flag_pages()


def page_of(code: str) -> Page:
    known = {page.code: page for page in pages()}
    refuse_unknown([code], known, "code")
    return known[code]


def as_markdown(title: str, own: list[Page]) -> str:
    head = f"# {title}\n\nGenerated from the code by `nox -s docs`. `curry explain CODE` prints the same text.\n"
    return "\n".join([head, *(f"## {page.code}\n\nSeverity: {page.severity}.\n\n{page.text}\n" for page in own)])


if __name__ == "__main__":
    for title, own in (("Rules", rule_pages()), ("Flags", flag_pages())):
        Path(sys.argv[1], f"{title.lower()}.md").write_text(as_markdown(title, own), encoding="utf-8")
