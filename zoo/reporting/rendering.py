"""Renders the Jinja2 templates in `templates/`. Autoescaping keeps users' names and values as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

lazy import jinja2


@dataclass(frozen=True)
class Section:
    """A section of a page: its `title`, a `template` in `templates/sections/`, and that template's variables."""

    title: str
    template: str
    context: Mapping[str, Any]


def format_percent(share: float) -> str:
    """Format `share` as a percentage, with more decimals below 1%."""
    if share == 0 or abs(share) >= 0.01:
        return f"{share:.1%}"
    return f"{share:.2%}" if abs(share) >= 0.001 else f"{share:.3%}"


def format_signed(value: float) -> str:
    """Format `value` with four decimals and a typographic sign."""
    return f"{value:+.4f}".replace("-", "−")


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("zoo.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=False,
    )
    environment.filters |= {"percent": format_percent, "signed": format_signed, "number": format}
    return environment


def render_page(**context: Any) -> str:
    """Return `page.html` rendered with the variables in `context`."""
    return _create_environment().get_template("page.html").render(context) + "\n"
