"""Applies fitted features to batches of prediction rows, from their stored states alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import ColumnType, UnencodedValues, Values, load_dictionary, read_column_metadata
from zoo_featurestore.columns.dictionary import Dictionary, OverlayDictionary, find_in_dictionaries
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Lookup, Part, name_outputs
from zoo_featurestore.graph.evaluator import Step, StepEvaluator
from zoo_featurestore.graph.lookup_tables import LookupTableCache
from zoo_featurestore.graph.stored_pipeline import StoredPipeline
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.readers.raw_batch import InvalidLevelError, RawBatch
from zoo_featurestore.storage.array_file import Pack

SMALL_BATCH_ROWS = 256
_CONCATENABLE_TYPE_IDS = {
    arrow_type.id
    for arrow_type in (pa.string(), pa.large_string(), pa.string_view(), pa.int64(), pa.float64(), pa.null())
}


class Pipeline:
    """The loaded steps of `stored`. `get_kind` returns the class of a step kind, and `open_file` opens a file by name.

    `replaced_states` is described in `with_states`. A pipeline is safe to share between threads: the categories that a
    batch adds to a dictionary stay with that batch.
    """

    def __init__(
        self,
        stored: StoredPipeline,
        get_kind: Callable[[str], Any],
        open_file: Callable[[str], Pack],
        replaced_states: Mapping[str, Pack] | None = None,
    ) -> None:
        self.stored = stored
        self.open_file = open_file
        self.raw_columns = list(stored.raw_columns)
        self._get_kind = get_kind
        self._replaced_states = dict(replaced_states or {})
        fitted_states = {name: open_file(step.state_file) for name, step in stored.steps.items()}
        states = fitted_states | self._replaced_states
        self.steps = [
            Step(
                name=name,
                feature=get_kind(step.kind).parse(step.parameters, name),
                state=states[name],
                input_producers=step.input_producers,
                dependency_states={dependency: states[dependency] for dependency in step.dependencies},
            )
            for name, step in stored.steps.items()
        ]

        table_state = open_file(stored.table_file)
        table_columns = read_column_metadata(table_state)
        self.column_types: dict[str, ColumnType] = {name: table_columns[name].type for name in self.raw_columns}
        dictionaries = {name: load_dictionary(table_state, name) for name in self.raw_columns}
        self._output_columns: dict[str, list[str]] = {}
        for name, state in fitted_states.items():
            outputs = read_column_metadata(state)
            self._output_columns[name] = list(name_outputs(name, outputs))
            self.column_types |= name_outputs(name, {suffix: output.type for suffix, output in outputs.items()})
            dictionaries |= name_outputs(name, {suffix: load_dictionary(state, suffix) for suffix in outputs})
        self.dictionaries = {name: dictionary for name, dictionary in dictionaries.items() if dictionary is not None}
        self.matchers = {
            name: LevelMatcher(self.dictionaries[name]) for name in self.raw_columns if name in self.dictionaries
        }
        self._date_columns = [
            name
            for name, matcher in self.matchers.items()
            if self.column_types[name] == "level" and matcher.may_hold_dates()
        ]

        self.evaluator = StepEvaluator(self.dictionaries, self.matchers)
        self.lookups = {step.name: step.open_lookup() for step in self.steps if not step.feature.requires_history}
        self.requires_history = len(self.lookups) < len(self.steps)
        text_inputs = {name for step in self.steps if step.feature.reads_text for name in step.input_producers}
        self._decoded_columns = text_inputs & self.dictionaries.keys()
        self._lookup_tables = LookupTableCache(
            {name: len(self.dictionaries[name]) for name in self.dictionaries if self.column_types[name] == "level"}
        )
        self._batch_lookups = {} if self.requires_history else self._precompute_steps()

    def list_refreshable_steps(self) -> list[str]:
        """Return the steps whose states summarize data. The other steps' states are model parameters."""
        return [step.name for step in self.steps if step.feature.has_refreshable_state]

    def with_states(self, states: Mapping[str, Pack]) -> Pipeline:
        """Return a pipeline in which `states` replace those of the named refreshable steps, without a refit.

        Model parameters stay, and so do the dictionaries of all columns, since the parameters are indexed by their
        codes. A replacement must therefore keep every code that another step reads from it or passes to it.
        """
        refreshable_steps = self.list_refreshable_steps()
        for name in states:
            if name not in refreshable_steps:
                raise ValueError(f"states must name refreshable steps, which are {refreshable_steps}, got {name!r}")
        pipeline = Pipeline(self.stored, self._get_kind, self.open_file, {**self._replaced_states, **states})
        for step in pipeline.steps:
            if not states.keys().isdisjoint([step.name, *step.dependency_states]):
                step.feature.check_state(step.state, step.dependency_states)
        return pipeline

    def _precompute_steps(self) -> dict[str, Lookup]:
        """Fill the lookup tables, and return the lookups of the steps that must still run on each batch."""
        batch_lookups = {}
        for step in self.steps:
            lookup = self.lookups[step.name]
            if lookup is None:
                continue
            reads_other_state = not step.dependency_states.keys() <= set(step.input_producers.values())
            has_decoded_output = not self._decoded_columns.isdisjoint(self._output_columns[step.name])
            needs_only_codes = not (step.feature.reads_text or reads_other_state or has_decoded_output)
            evaluate = partial(self.evaluator.evaluate_batch, step.name, lookup, overlays={})
            if not (needs_only_codes and self._lookup_tables.add_step(step.input_producers, evaluate)):
                batch_lookups[step.name] = lookup
        return batch_lookups

    def create_overlays(self, names: Collection[str]) -> dict[str, Dictionary]:
        """Return, for each of the columns `names`, a dictionary that gives unseen categories distinct codes."""
        return {
            name: OverlayDictionary(
                self.dictionaries[name], self.matchers[name].find if name in self.matchers else None
            )
            for name in names
        }

    def check_ambiguous_values(self, batch: RawBatch) -> None:
        """Raise `UserError` for a date or a pandas NaN in `batch` that may be any of several training categories."""
        for name in filter(batch.batch.__contains__, self._date_columns):
            batch.convert_column(name, self.matchers[name].refuse_ambiguous_dates)
        if not getattr(batch.source, "is_pandas", False):
            return
        for name, matcher in self.matchers.items():
            if self.column_types[name] == "level" and name in batch.batch and batch.batch[name].null_count:
                batch.convert_column(name, matcher.refuse_ambiguous_nulls, batch.batch[name])

    def transform_batch(self, batch: RawBatch) -> Part:
        """Return every column of the pipeline for `batch`. The pipeline must not require history."""
        self.check_ambiguous_values(batch)
        overlays = self.create_overlays(self._decoded_columns)
        part = Part(self._encode_raw_columns(batch, overlays), overlays.get)
        self._lookup_tables.fill_columns(part.values, self.raw_columns)
        for name, lookup in self._batch_lookups.items():
            try:
                outputs = self.evaluator.evaluate_batch(name, lookup, part, overlays)
            except InvalidLevelError as error:
                raise UserError(f"{batch.source.locate_row(batch.row_indices[error.row])}: {error}") from None
            part.values |= outputs
            self._lookup_tables.fill_columns(part.values, outputs)
        return part

    def _encode_raw_columns(self, batch: RawBatch, overlays: Mapping[str, Dictionary]) -> dict[str, Values]:
        values: dict[str, Values] = {}
        for names in self._group_raw_columns(batch, overlays):
            concatenated = _read_concatenated(batch, names) if len(names) > 1 else None
            if concatenated is None:
                for name in names:
                    values[name] = self.evaluator.encode_column(name, batch.read_typed(name), overlays)
            elif isinstance(concatenated, np.ndarray):
                values |= zip(names, concatenated.reshape(len(names), -1), strict=True)
            else:
                values |= zip(names, self._find_codes(names, concatenated), strict=True)
        return values

    def _group_raw_columns(self, batch: RawBatch, overlays: Mapping[str, Dictionary]) -> Collection[list[str]]:
        """Group the raw columns of equal types. In a small batch call overhead dominates, so a group is read once."""
        if len(batch) > SMALL_BATCH_ROWS:
            return [[name] for name in self.raw_columns]
        groups: dict[object, list[str]] = {}
        missing_spellings = batch.source.spec.missing
        for name in self.raw_columns:
            column_type = self.column_types[name]
            is_plain = column_type in ("level", "number") and name not in overlays and name not in missing_spellings
            type_id = batch.batch[name].type.id if is_plain else None
            groups.setdefault((column_type, type_id) if type_id in _CONCATENABLE_TYPE_IDS else name, []).append(name)
        return groups.values()

    def _find_codes(self, names: Sequence[str], texts: pa.Array) -> np.ndarray:
        """Return int32 (columns, rows) codes for `texts`, which are the columns `names` concatenated."""
        dictionaries = [self.dictionaries[name] for name in names]
        codes = find_in_dictionaries(dictionaries, texts).reshape(len(names), -1)
        row_count = codes.shape[1]
        for index, largest_code in enumerate(codes.max(axis=1).tolist()):
            if largest_code == len(dictionaries[index]):
                column = texts.slice(index * row_count, row_count)
                self.matchers[names[index]].fill_unseen(column, codes[index], largest_code)
        return codes


def _read_concatenated(batch: RawBatch, names: Sequence[str]) -> UnencodedValues | None:
    """Return the typed columns `names` as one array, or None on an error, which must name a single column."""
    concatenated = {names[0]: pa.concat_arrays([batch.batch[name] for name in names])}
    try:
        return RawBatch(batch.source, concatenated, [*batch.row_indices] * len(names)).read_typed(names[0])
    except UserError:
        return None
