"""Upgrades the content of a format-1 `model.json` to format 2, in memory. Stored files are never rewritten."""

from copy import deepcopy
from typing import Any

_EVENT_KINDS = {"activity", "visited", "favourite", "similar", "bag", "event timeline"}


def migrate_model_from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `content` with the settings that preserve the behaviour of format 1.

    A log with neither `cutoff` nor `row_time` gets `cutoff = "end"`.
    Every other key that format 2 added has a default that gives the behaviour of format 1.
    """
    migrated = deepcopy(content)
    for source in migrated["sources"]:
        source["data"]["level_format"] = 1  # durations, pandas periods and no-break spaces are read as in format 1
        for step in source["pipeline"]["steps"].values():
            if step["kind"] in _EVENT_KINDS:
                _set_default_cutoff(step["params"]["events"])
            elif step["kind"] == "bags input":
                _set_default_cutoff(step["params"]["bag"]["events"])
    return migrated


def _set_default_cutoff(events: dict[str, Any]) -> None:
    if not events["cutoff"] and not events["row_time"]:
        events["cutoff"] = "end"
