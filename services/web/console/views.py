"""The templates, and the filters that put numbers and times into words. All is escaped."""

from datetime import datetime
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from routebook.replay.wording import count, listing, moment
from routebook.schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from routebook.services.web.console import charts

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
    """Names go in the query, where `..` and `a/b` are as safe as any other."""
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
    """As it follows "per" or "last"."""
    return _PERIODS.get(time_ms) or _duration(time_ms)


def _share(part: int, whole: int) -> str:
    """Only none is 0%, and only all is 100%."""
    if not whole:
        return "\N{EN DASH}"
    if part in (0, whole):
        return f"{part // whole:.0%}"
    return "<0.1%" if part * 1000 < whole else f"{min(part / whole, 0.999):.1%}"


def _value(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _visible(name: str) -> str:
    """Spells out what would otherwise not be seen, so that each id can be read and clicked."""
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
_environment.globals.update(url=url, charts=charts, DIMENSIONS=DIMENSIONS)
_environment.filters.update(
    number="{:,}".format,
    score="{:.3f}".format,
    percent="{:.2f}%".format,
    compact=lambda number: "".join(_in_units(number, _UNITS, "")),
    size=lambda size: " ".join(_in_units(size, _UNITS, "")) + "B",
    visible=_visible,
    words=lambda code: code.replace("_", " ").replace("llm", "LLM"),
    tone=lambda status: charts.TONES.get(status, "quiet"),
    counted=count,
    listing=listing,
    time=_time,
    duration=_duration,
    period=_period,
    share=_share,
    value=_value,
    clip=_clip,
)
