"""Formats the results of commands as text tables and JSON values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import zoo


@dataclass(frozen=True)
class CommandOutput:
    """What a command prints: `json_value` with `--json`, otherwise `content`, which is text or a table's rows."""

    json_value: Any
    content: str | Sequence[Mapping[str, Any]]
    exit_code: int = 0

    def format_text(self, as_json: bool) -> str:
        """Return the text for standard output, as JSON if `as_json` is set."""
        if as_json:
            return json.dumps(self.json_value, default=str)
        return self.content if isinstance(self.content, str) else format_table(self.content)


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return `rows` as aligned columns under the keys of the first row. Numeric columns are right-aligned."""
    columns = []
    for name in rows[0] if rows else ():
        cells = [name, *(_format_cell(row[name]) for row in rows)]
        width = max(map(len, cells))
        is_numeric = any(isinstance(row[name], int | float) for row in rows)
        columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.5f}" if isinstance(value, float) else str(value)


def format_with_warnings(messages: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a paragraph for each of the warning `messages`, followed by the table of `rows`."""
    return "\n\n".join([*(f"Warning: {message}" for message in messages), format_table(rows)])


def format_result(result: zoo.Result) -> CommandOutput:
    """Return the validation metrics of the runs in `result`, below those of a constant prediction."""
    keys = ("name", "plugin", "logloss", "auc", "calibration")
    rows = [
        {key: getattr(run, key) for key in keys}
        | {"steps": run.steps or None, "weight": result.final.weights.get(run.name), "run": run.run_id[:8]}
        for run in result.runs
    ]
    constant = dict.fromkeys(rows[0]) | {"name": "(constant)", "logloss": result.final.constant_logloss, "auc": 0.5}
    summaries = [run.summary() for run in result.runs]
    summary: dict[str, Any] = {"warnings": result.warnings, "final": result.final.run_id, "runs": summaries}
    paragraphs = [format_with_warnings(result.warnings, [constant, *rows])]
    if result.judgement:
        summary["gate"] = replace(result.judgement, promotion=result.promotion).summary()
        heading = f"On {result.judgement.rows:,} held-out rows, for the candidate that was trained without them:"
        paragraphs.append(f"{heading}\n{format_judgement(result.judgement)}")
    if result.promotion:
        summary["promotion"] = result.promotion.serialize()
        paragraphs.append(str(result.promotion))
    return CommandOutput(summary, "\n\n".join(paragraphs), exit_code=0 if result.passed else 1)


def format_judgement(judgement: zoo.Judgement) -> str:
    """Return the leaderboard of `judgement`, its metrics for each value of `--by`, and its remarks."""
    lines = [format_table(judgement.leaderboard())]
    if judgement.breakdown:
        rows = [metrics.serialize() | {"value": repr(metrics.value)} for metrics in judgement.breakdown]
        lines += ["", format_table(rows)]
    return "\n".join([*lines, *judgement.remarks()])


def format_arrow_table(table: Any) -> CommandOutput | None:
    """Return the rows of the Arrow `table`, or None if it is None because it was written to a file."""
    if table is None:
        return None
    rows = table.to_pylist()
    return CommandOutput(rows, rows)
