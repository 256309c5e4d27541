"""Gives every compared model the same current events."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.scoring.current_events import load_current_events
from zoo.scoring.scorer import Scorer
from zoo_featurestore.dataset.maturity import find_log_end
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.graph.event_inputs import EventUpdate, assign_event_inputs, get_log_name
from zoo_featurestore.runtime.context import Runtime


@dataclass(frozen=True)
class RefreshedScorers:
    """The `scorers` with current events, the `warnings` about those, and the time up to which the logs extend."""

    scorers: dict[int, Scorer]
    warnings: list[str]
    log_end: int | None


def refresh_scorers(scorers: Mapping[int, Scorer], events: Any, runtime: Runtime) -> RefreshedScorers:
    """Give each of `scorers` those logs among `events` that it reads. Each refresh runs within `runtime`."""
    log_names = {index: _list_log_names(scorer) for index, scorer in scorers.items()}
    inputs_by_log = assign_event_inputs(events, set().union(*log_names.values()))
    refreshed = dict(scorers)
    warnings = []
    logs = []
    for index, scorer in scorers.items():
        if inputs := {name: inputs for name, inputs in inputs_by_log.items() if name in log_names[index]}:
            current = load_current_events([source.pipeline for source in scorer.sources], EventUpdate(inputs), runtime)
            refreshed[index] = scorer.with_pipelines(current.pipelines)
            warnings += current.warnings
            logs += [log for log in current.logs.values() if not log.spec.cutoff]
    return RefreshedScorers(refreshed, list(dict.fromkeys(warnings)), find_log_end(logs))


def _list_log_names(scorer: Scorer) -> set[str]:
    features = (step.feature for source in scorer.sources for step in source.pipeline.steps)
    return {get_log_name(feature.events) for feature in features if isinstance(feature, EventFeature)}
