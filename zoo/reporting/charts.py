"""The data and the axes of the SVG charts that `templates/charts.html` draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

COLOUR_COUNT = 8


@dataclass(frozen=True)
class Line:
    """A series of points in data coordinates."""

    name: str
    x: Any
    y: Any
    style: str  # CSS classes: a colour or `baseline`, and `main` for a thicker line
    has_markers: bool = False
    margins: Any = ()  # the half-height of each point's error bar


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`."""

    title: str
    low: float
    high: float
    format_tick: Callable[[float], str] = "{:g}".format
    has_integer_ticks: bool = False
    tick_count: int = 5

    @classmethod
    def from_values(cls, title: str, values: Sequence[Any]) -> Axis:
        """Return an axis that covers every array in `values`, with a margin."""
        combined = np.concatenate(values)
        low = float(combined.min())
        high = float(combined.max())
        margin = 0.06 * (high - low) or 0.01
        return cls(title, low - margin, high + margin)

    def compute_ticks(self) -> list[float]:
        """Return the multiples of a round step that lie on the axis."""
        min_step = max((self.high - self.low) / self.tick_count, 1 if self.has_integer_ticks else 0)
        power = 10 ** math.floor(math.log10(min_step))
        step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= min_step * 0.999)
        indexes = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [round(index * step, 12) for index in indexes]

    def scale_value(self, value: float, start: float, end: float) -> float:
        """Map `value` to a pixel coordinate from `start` to `end`, clipped to the axis."""
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return float(start + (end - start) * share)


@dataclass(frozen=True)
class Plot:
    """A line chart. The first of `lines` is drawn on top."""

    lines: Sequence[Line]
    x: Axis
    y: Axis


def get_colour(index: int) -> str:
    """Return the CSS class of the colour at `index` in the palette."""
    return f"c{index % COLOUR_COUNT}"
