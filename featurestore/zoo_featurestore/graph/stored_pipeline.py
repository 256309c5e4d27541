"""The record of a fitted pipeline in `model.json`. Stored keys appear only in its serializers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Self


@dataclass(frozen=True)
class StoredStep:
    """One fitted feature, encoder or model."""

    kind: str
    parameters: Mapping[str, Any]
    state_file: str
    input_producers: Mapping[str, str | None]  # each input column, and the step that outputs it; None if it is raw
    dependencies: Sequence[str]  # the steps whose states it may read
    requires_history: bool
    per_split: bool

    def serialize(self) -> dict[str, Any]:
        """Return the stored JSON."""
        return {
            "kind": self.kind,
            "params": dict(self.parameters),
            "state": self.state_file,
            "reads": dict(self.input_producers),
            "makers": list(self.dependencies),
            "recounts": self.requires_history,
            "per_split": self.per_split,
        }

    @classmethod
    def deserialize(cls, content: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` stored as `content`."""
        return cls(
            kind=content["kind"],
            parameters=content["params"],
            state_file=content["state"],
            input_producers=content["reads"],
            dependencies=content["makers"],
            requires_history=content["recounts"],
            per_split=content["per_split"],
        )


@dataclass(frozen=True)
class ReplayPlan:
    """The origin of the training rows' values in a history replay. None stands for the table."""

    recomputed_steps: frozenset[str | None]  # their values change with the prediction rows
    stored_producers: frozenset[str | None]  # their values are read from history files


@dataclass(frozen=True)
class StoredPipeline:
    """The fitted `steps`, in topological order, over `raw_columns`. Files are named without a directory."""

    table_file: str
    split_file: str
    raw_columns: Sequence[str]
    steps: Mapping[str, StoredStep]

    def serialize(self) -> dict[str, Any]:
        """Return the stored JSON."""
        steps = {name: step.serialize() for name, step in self.steps.items()}
        return {"table": self.table_file, "split": self.split_file, "raw": list(self.raw_columns), "steps": steps}

    @classmethod
    def deserialize(cls, content: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` stored as `content`."""
        steps = {name: StoredStep.deserialize(step) for name, step in content["steps"].items()}
        return cls(content["table"], content["split"], content["raw"], steps)

    def with_step(self, name: str, step: StoredStep) -> Self:
        """Return this pipeline followed by `step` under `name`."""
        return replace(self, steps={**self.steps, name: step})

    def is_compatible(self, other: StoredPipeline) -> bool:
        """Return whether `other` was fitted on the same split, and has equal steps under all shared names."""
        shared_names = self.steps.keys() & other.steps.keys()
        has_equal_steps = all(self.steps[name] == other.steps[name] for name in shared_names)
        return self.split_file == other.split_file and has_equal_steps

    def merge(self, other: StoredPipeline) -> Self:
        """Return the pipeline with the columns and steps of this one and of the compatible `other`."""
        raw_columns = sorted({*self.raw_columns, *other.raw_columns})
        return replace(self, raw_columns=raw_columns, steps={**self.steps, **other.steps})

    def get_state_file(self, producer: str | None) -> str:
        """Return the state file of the step `producer`, or of the table for None."""
        return self.steps[producer].state_file if producer else self.table_file

    def get_rows_file(self, producer: str | None) -> str:
        """Return the file with the training values of the step `producer`, or of the table for None."""
        return str(PurePath(self.get_state_file(producer)).with_suffix(".rows"))

    def list_state_files(self) -> list[str]:
        """Return the state files of the table and of each step."""
        return [self.table_file, *(step.state_file for step in self.steps.values())]

    def list_history_files(self) -> list[str]:
        """Return the files of training rows that scoring reads. There are none unless a step requires history."""
        rows_files = [self.get_rows_file(producer) for producer in self.plan_replay().stored_producers]
        return sorted([*rows_files, self.split_file]) if rows_files else []

    def plan_replay(self) -> ReplayPlan:
        """Return which training values a history replay recomputes, and which it reads from files."""
        changing_steps: set[str] = set()
        for name, step in self.steps.items():
            has_changing_input = not changing_steps.isdisjoint(step.input_producers.values())
            if not step.per_split and (step.requires_history or has_changing_input):
                changing_steps.add(name)
        read_producers: set[str | None] = set()  # those whose values for the training rows are needed
        for name, step in reversed(list(self.steps.items())):
            if step.requires_history or (name in read_producers and name in changing_steps):
                read_producers.update(step.input_producers.values())
        return ReplayPlan(frozenset(read_producers & changing_steps), frozenset(read_producers - changing_steps))
