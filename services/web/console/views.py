"""The templates, and the filters that put numbers and times into words. All is escaped."""

from datetime import datetime
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from routebook.replay.attempts import LEGEND
from routebook.replay.wording import chance, count, listing, moment
from routebook.schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from routebook.schemas.config_values import duration_text
from routebook.schemas.rules import ONE
from routebook.services.web.console import charts
from routebook.store.task_search import NONE

DIMENSIONS = {
    "capability_fit": "Capability",
    "cost_fit": "Cost",
    "latency_fit": "Latency",
    "trust_compatibility": "Trust",
    "historical_performance": "History",
}
_UNITS_MS = (("d", DAY_MS), ("h", HOUR_MS), ("min", MINUTE_MS), ("s", SECOND_MS))
_PERIODS = {SECOND_MS: "second", MINUTE_MS: "minute", HOUR_MS: "hour", DAY_MS: "day"}
_UNITS = (("G", 10**9), ("M", 10**6), ("k", 10**3))


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(values)


def asset(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


def url(path: str, *given: dict[str, object], **more: object) -> str:
    """Return an address. Names go in its query, where `..` and `a/b` need no special care."""
    fields = {key: value for each in (*given, more) for key, value in each.items()}
    query = urlencode({key: value for key, value in fields.items() if value})
    return f"{path}?{query}" if query else path


def _time(time: datetime | int, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    return (moment(time) if isinstance(time, int) else time).strftime(layout)


def _in_units(number: float, units: tuple[tuple[str, int], ...], least: str) -> tuple[str, str]:
    name, size = next((unit for unit in units if abs(number) >= unit[1]), (least, 1))
    scaled = number / size
    return f"{scaled:,.{1 if abs(scaled) < 100 else 0}f}".removesuffix(".0"), name


def _duration(time_ms: float | None) -> str:
    if time_ms is None:
        return "\N{EN DASH}"
    return "\N{NO-BREAK SPACE}".join(_in_units(time_ms, _UNITS_MS, "ms"))


def _period(time_ms: int) -> str:
    """Name a length of time as it follows "per" or "last"."""
    return _PERIODS.get(time_ms) or _duration(time_ms)


def _share(part: int, whole: int) -> str:
    """Return a percentage that is never rounded to 0% or 100%."""
    if not whole:
        return "\N{EN DASH}"
    if part in (0, whole):
        return f"{part // whole:.0%}"
    return "<0.1%" if part * 1000 < whole else f"{min(part / whole, 0.999):.1%}"


def _value(value: object, field: str) -> str:
    """Write a setting's value as the configuration file would have it."""
    if field.endswith("_ms") and isinstance(value, int):
        return duration_text(value) or "0s"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _visible(name: str) -> str:
    """Spell out invisible characters, so that each id can be read and clicked."""
    if name.isprintable() and name == name.strip():
        return name
    return repr(name)


def _clip(text: str, chars: int) -> str:
    return text if len(text) <= chars else text[:chars] + "\N{HORIZONTAL ELLIPSIS}"


_environment = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals.update(
    url=url, charts=charts, DIMENSIONS=DIMENSIONS, LEGEND=LEGEND, NONE=NONE, ONE=ONE
)
_environment.filters.update(
    number="{:,}".format,
    score="{:.3f}".format,
    percent="{:.2f}%".format,
    compact=lambda number: "".join(_in_units(number, _UNITS, "")),
    size=lambda size: " ".join(_in_units(size, _UNITS, "")) + "B",
    visible=_visible,
    sentence=lambda text: f"{text[:1].upper()}{text[1:].removesuffix('.')}.",
    words=lambda code: code.replace("_", " ").replace("llm", "LLM"),
    tone=lambda status: charts.TONES.get(status, "quiet"),
    chance=chance,
    counted=count,
    listing=listing,
    time=_time,
    duration=_duration,
    period=_period,
    share=_share,
    value=_value,
    clip=_clip,
)
