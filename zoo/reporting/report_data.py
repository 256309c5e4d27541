"""The input of every section builder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from zoo.artifacts.profile import ColumnDistribution
from zoo.artifacts.run import Run
from zoo.evaluation.bootstrap import BootstrapStatistics
from zoo.evaluation.judgement import Judgement
from zoo.reporting.charts import get_colour

MAX_LINES = 6


@dataclass(frozen=True)
class StyledRun:
    """A run with its name and its CSS classes on the page."""

    run: Run
    name: str
    style: str


@dataclass(frozen=True)
class ReportData:
    """Everything that a page shows."""

    kind: Literal["report", "evaluation", "backtest"]  # on held-out rows, on a labelled file, or after past origins
    target: str  # what is predicted
    description: str
    statistics: BootstrapStatistics
    judgement: Judgement
    runs: Sequence[StyledRun]  # empty for an export
    columns: Mapping[str, ColumnDistribution]  # the first model's profile
    bin_counts: Mapping[str, np.ndarray]  # of the rows that are compared with the profile
    row_set: str  # the name of those rows
    member_weights: Mapping[str, float] = field(default_factory=dict)  # of the first candidate, by candidate name

    def get_style(self, index: int) -> str:
        """Return the CSS classes of the candidate at `index`."""
        is_constant = index == len(self.statistics.candidates) - 1
        return "baseline" if is_constant else get_model_style(index)

    def iter_plotted_candidates(self) -> Iterator[tuple[int, str, str]]:
        """Yield the index, name and style of each candidate that line charts show."""
        for index, candidate in enumerate(self.statistics.candidates[:-1][:MAX_LINES]):
            yield index, candidate.name, self.get_style(index)


def get_model_style(index: int) -> str:
    """Return the CSS classes of the model at `index`. The first has a thicker line."""
    return f"{get_colour(index)} main" if index == 0 else get_colour(index)
