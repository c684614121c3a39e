"""`[tool.curry]` in pyproject.toml, and `# curry: ignore[code]` on a line."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from curry_core.finding import Finding
from curry_core.health.flags import Flag
from curry_core.health.thresholds import Thresholds

MAX_BYTES = 1 << 20
CRASH_CODES = ("wrong-dimension", "wrong-device-or-dtype", "broken-graph")
_IGNORE = re.compile(r"#\s*curry:\s*ignore(?:\[([^\]]*)\])?")

Groups = dict[str, dict[str, tuple[int, int]]]


class ConfigError(ValueError):
    pass


@dataclass(frozen=True)
class Config:
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    steps: int | None = None
    every: int | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    groups: Groups = field(default_factory=dict)

    def enables(self, code: str) -> bool:
        return code not in self.ignore and (not self.select or code in self.select)

    def keeps(self, finding: Finding) -> bool:
        comment = _IGNORE.search(finding.at.text) if finding.at else None
        if comment and (comment[1] is None or finding.code in re.split(r"[,\s]+", comment[1])):
            return False
        return self.enables(finding.code)


def known_codes() -> list[str]:
    from curry_core.preflight.rule import all_rules

    return [*(rule.code for rule in all_rules()), *CRASH_CODES, *Flag.__members__]


def refuse_unknown(names: Iterable[str], known: Iterable[str], what: str) -> None:
    spellings = {name.lower(): name for name in known}
    for name in names:
        if name not in spellings.values():
            nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
            raise ConfigError(f"unknown {what} {name!r}; did you mean {spellings[nearest[0]]!r}?")


def load_config() -> Config:
    """From the nearest pyproject.toml that has a `[tool.curry]` table, here or in a folder above."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = folder / "pyproject.toml"
        if path.is_file() and (table := _read(path)) is not None:
            try:
                return parse_config(table)
            except ConfigError as error:
                raise ConfigError(f"{path}: {error}") from None
    return Config()


def _read(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of 1 MiB")
    try:
        tools = tomllib.loads(text := path.read_text(encoding="utf-8-sig")).get("tool")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        pasted = "; it holds a no-break space or a curly quote" if set(text) & set("\xa0\u201c\u201d") else ""
        raise ConfigError(f"{path} is not valid TOML: {error}{pasted}") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error}") from None
    return tools.get("curry") if isinstance(tools, dict) else None


def parse_config(table: Any) -> Config:
    entries = _table(table, "tool.curry", [f.name for f in fields(Config)])
    for key in ("select", "ignore"):
        codes = entries.get(key, [])
        if not isinstance(codes, list | tuple) or not all(isinstance(code, str) for code in codes):
            raise ConfigError(f'{key} must be a list of codes, such as {key} = ["unused-layer"]')
        if codes:
            refuse_unknown(codes, known_codes(), "code")
        entries[key] = tuple(codes)
    for key in ("steps", "every"):
        if entries.get(key) is not None and (type(entries[key]) is not int or entries[key] < 1):
            raise ConfigError(f"{key} must be a whole number of at least 1, not {entries[key]!r}")
    limits = _table(entries.get("thresholds", {}), "thresholds", [f.name for f in fields(Thresholds)])
    for key, limit in limits.items():
        if type(limit) not in (int, float) or not limit > 0:
            raise ConfigError(f"thresholds.{key} must be a positive number, not {limit!r}")
    entries["thresholds"], entries["groups"] = Thresholds(**limits), parse_groups(entries.get("groups", {}))
    return Config(**entries)


def parse_groups(table: Any) -> Groups:
    groups = {layer: _table(spans, f"groups.{layer}") for layer, spans in _table(table, "groups").items()}
    for layer, spans in groups.items():
        for name, span in spans.items():
            ends = (span.start or 0, span.stop) if isinstance(span, slice | range) else span
            if not (isinstance(ends, list | tuple) and list(map(type, ends)) == [int, int] and 0 <= ends[0] < ends[1]):
                raise ConfigError(f"groups.{layer}.{name} must be [first channel, end], not {span!r}")
            spans[name] = tuple(ends)
    return groups


def _table(value: Any, name: str, keys: list[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{name} must be a table, not {value!r}")
    if keys:
        refuse_unknown(value, keys, "key")
    return dict(value)
