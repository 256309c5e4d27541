"""Writes `[data]`: the role of each column of the training file."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from zoo.autoconfig import aggregated_rows, date_features, grouping, screening, time_column
from zoo.autoconfig.class_counts import ClassCounts, read_class_counts
from zoo.autoconfig.column_types import ColumnProfile, profile_columns
from zoo.autoconfig.date_features import DateColumns
from zoo.autoconfig.declarations import declare_types, extend_column_list
from zoo.autoconfig.invalid_cells import TypedColumn, check_times, report_invalid_cells
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.autoconfig.sampling import draw_sample
from zoo.autoconfig.snapshot_detection import write_entity
from zoo.autoconfig.time_column import TimeColumn
from zoo.autoconfig.time_formats import resembles_dates
from zoo_featurestore.columns.column import ColumnType
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.split import MIN_PERIODS
from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.settings import normalize_name

_PATH = ("data",)


@dataclass(frozen=True)
class DataProfile:
    """What the other sections of the recipe are derived from."""

    columns: Mapping[str, ColumnProfile]  # all of the training file's
    test_columns: Mapping[str, ColumnProfile]  # empty with no test file
    inputs: list[ColumnProfile]  # the features, apart from the row time
    dates: DateColumns
    counts: ClassCounts
    is_complete: bool  # the sample holds every training row

    def select_inputs(self, column_type: ColumnType) -> list[ColumnProfile]:
        """Return the `inputs` of `column_type`."""
        return [column for column in self.inputs if column.column_type == column_type]


class DataSectionWriter:
    """Completes the `[data]` table of `builder`, in which the user's keys are already set.

    `event_keys` are the columns shared with an event log. With `is_untimed`, no column becomes the row time.
    """

    def __init__(self, builder: RecipeBuilder, event_keys: Collection[str], is_untimed: bool) -> None:
        self._builder = builder
        self._event_keys = event_keys
        self._is_untimed = is_untimed
        table = builder.tables["data"]
        untimed_keys = {"time": None, "horizon": None, "origin": None}  # until the time column is found
        self._spec = spec = DataSpec.parse(table if "column" in table.get("time", ()) else table | untimed_keys, "data")
        self._key_names = (*event_keys, *map(normalize_name, spec.id), *spec.entity, *filter(None, [spec.group]))
        self._label_names = {*spec.outcome_columns, *filter(None, [spec.weight])}
        named = {*self._key_names, *([spec.time.column] if spec.time else [])}
        categorical = (*self._key_names, *(spec.categorical or ()))
        reading_spec = spec.model_copy(update={"time": None, "categorical": categorical})
        sample = draw_sample(spec.train, reading_spec, self._label_names | named)
        source = sample.sources[0]
        source.get_column_indices(
            sorted(named - set(map(normalize_name, spec.id)) if source.has_implicit_row_ids else named)
        )
        # An immature row may have an empty label. Training knows the origin, and refuses any other such row.
        self._on_unlabelled = (lambda _: None) if parse_duration(table.get("horizon", "0d")) else None
        self._sample, self._counts = read_class_counts(sample, spec, self._on_unlabelled)
        self._columns = profile_columns(self._sample, self._get_time_hint)
        if self._counts.is_aggregated:
            aggregated_rows.refuse_total_rows(self._columns.values(), self._counts, source.name)
        self._test_sample = None
        self._test_columns: dict[str, ColumnProfile] = {}
        if spec.test is not None:
            expected = self._columns.keys() - self._label_names
            self._test_sample = draw_sample(spec.test, source.spec, expected, is_test=True)
            self._test_columns = profile_columns(self._test_sample, self._get_time_hint)
        self._distinct_row_count = screening.count_distinct_rows(self._columns.values())

    def write_section(self) -> DataProfile:
        """Assign the roles, write them, and return them."""
        excluded_names = {*self._label_names, *self._spec.ignore}
        candidates = [column for name, column in self._columns.items() if name not in excluded_names]
        row_time = self._write_row_time(candidates)
        candidates = [column for column in candidates if not row_time or column is not row_time.column]
        entity = write_entity(self._builder, candidates, row_time, self._key_names, self._counts.is_aggregated)
        candidates = [column for column in candidates if column not in entity]
        group_name = self._spec.group or self._write_group(candidates, row_time)
        inputs = list(self._screen_columns(candidates, row_time, group_name))
        self._note_ambiguous_names()
        if not self._builder.get_value("data", "id"):
            id_columns = [self._columns[key] for key in self._event_keys] or entity
            self._builder.set_value("data", "id", value=[column.header for column in id_columns])
        if not (inputs or self._event_keys):
            problem = f"{self._sample.sources[0].name} has no column to learn from."
            raise UserError(" ".join([problem, *self._builder.notes]))
        dates = DateColumns(row_time, self._resolve_dates(inputs, row_time))
        self._note_later_dates(dates)
        declare_types(self._builder, _PATH, inputs, self._sample)
        self._builder.tables["data"]["categorical"] = []  # if unset, every other column would be categorical
        extend_column_list(self._builder, (*_PATH, "categorical"), (c for c in inputs if c.column_type == "level"))
        self._report_invalid_cells(inputs, dates)
        return DataProfile(self._columns, self._test_columns, inputs, dates, self._counts, self._sample.is_complete)

    def _get_time_hint(self, name: str) -> TimeSpec:
        hint = time_column.parse_time_hint(self._builder, _PATH)
        declared_format = self._builder.get_value("features", date_features.get_elapsed_feature_name(name), "format")
        return hint.model_copy(update={"format": str(declared_format)}) if declared_format else hint

    def _read_training_batches(self, source: Source, names: Collection[str]) -> Iterator[RawBatch]:
        spec = self._spec.model_copy(update={"id": ()})
        for batch, _, _ in spec.read_labelled_batches(source, names, self._on_unlabelled):
            rows = np.asarray(batch.row_indices)
            is_first = np.zeros(len(rows), bool)  # with trials, a row occurs once for each class
            is_first[np.unique(rows, return_index=True)[1]] = True
            yield batch if is_first.all() else batch.filter_rows(pa.array(is_first))

    def _write_row_time(self, candidates: Sequence[ColumnProfile]) -> TimeColumn | None:
        if (column := self._select_row_time(candidates)) is None:
            self._builder.tables["data"].pop("time", None)
            return None
        row_time = time_column.write_time_table(self._builder, _PATH, column)
        check_times(_PATH, self._sample, row_time, self._read_training_batches)
        time_column.write_period(self._builder, row_time, self._test_columns.get(column.name))
        return row_time

    def _select_row_time(self, candidates: Sequence[ColumnProfile]) -> ColumnProfile | None:
        if self._spec.time:
            return self._columns[self._spec.time.column]
        dates = []
        for column in candidates:
            if column.column_type != "time":
                self._check_unreadable_dates(column, "data.time.format")
            elif not screening.find_positive_only_reason(column, self._counts):
                dates.append(column)
        # Numbers or codes under a name such as `timestamp` may be times in a format that needs `--time`.
        unparsed = [column for column in candidates if time_column.may_hold_times(column)]
        event_table = self._builder.get_value("events", "log", default={})
        if self._event_keys and "cutoff" not in event_table:
            if "row_time" in event_table:
                self._sample.sources[0].get_column_indices([normalize_name(event_table["row_time"])])
                return self._columns[normalize_name(event_table["row_time"])]
            return time_column.select_point_in_time_column([] if self._is_untimed else [*dates, *unparsed])
        if self._is_untimed:
            return None
        dates = [column for column in dates if not screening.find_unavailable_reason(column, self._test_columns)]
        has_one_row_per_entity = any(c.naming.is_entity and self._is_unique(c) for c in self._columns.values())
        selected = time_column.select_validation_time(dates, self._test_columns, has_one_row_per_entity)
        if selected is None and unparsed:
            raise UserError(
                f"Validation must not train on later rows, and {unparsed[0].header!r} may be the time of a row, in a "
                f"format that is not evident. If it is, give --time {unparsed[0].header!r}. If the rows have no time, "
                "give --set data.time=false."
            )
        return selected

    def _check_unreadable_dates(self, column: ColumnProfile, format_key: str) -> None:
        """Refuse dates in an unknown format, which would otherwise become categories or the id."""
        if column.is_declared or column.column_type in ("time", "number") or column.naming.is_identifier:
            return
        if resembles_dates(column.probe, column.naming.is_time):
            advice = "If it holds no dates, list it under data.categorical or data.ignore."
            time_column.raise_unknown_format(column, format_key, advice)

    def _is_unique(self, column: ColumnProfile) -> bool:
        return column.cardinality >= screening.MIN_ID_UNIQUENESS * self._distinct_row_count

    def _write_group(self, candidates: Sequence[ColumnProfile], row_time: TimeColumn | None) -> str | None:
        period = self._builder.get_value("data", "time", "period")
        is_split_by_time = row_time is not None and time_column.count_periods(row_time.seconds, period) >= MIN_PERIODS
        is_complete = self._sample.is_complete and (self._test_sample is None or self._test_sample.is_complete)
        context = grouping.GroupingContext(self._counts, self._test_columns, is_complete, is_split_by_time)
        declared_features = set(self._spec.categorical or ())
        selected = grouping.select_group(
            [column for column in candidates if column.name not in declared_features], context
        )
        if selected is None:
            return None
        self._builder.set_value("data", "group", value=selected.column.header)
        text = f"{selected.column.header!r} is the validation group and not a feature: {selected.reason}."
        self._builder.add_note("data", "group", text=text)
        return selected.column.name

    def _screen_columns(
        self, candidates: Sequence[ColumnProfile], row_time: TimeColumn | None, group_name: str | None
    ) -> Iterator[ColumnProfile]:
        """Yield the features among `candidates`. Unless the user has named an id, the first row id becomes it."""
        for column in candidates:
            reason = screening.find_unavailable_reason(column, self._test_columns)
            reason = reason or screening.find_unusable_reason(column)
            if not reason and self._is_row_id(column):
                if not self._builder.get_value("data", "id"):
                    comment = "Copied to the predictions, and not a feature."
                    self._builder.set_value("data", "id", value=[column.header], comment=comment)
                    continue
                reason = "it only identifies the row"
            if column.name == group_name:
                continue
            reason = reason or self._find_exclusion_reason(column, row_time)
            if not reason:
                self._check_unreadable_dates(column, date_features.get_format_key(column))
                yield column
            elif column.name not in self._key_names:
                self._builder.add_note("data", text=f"Excluded {column.header!r}: {reason}.")

    def _is_row_id(self, column: ColumnProfile) -> bool:
        if not screening.is_row_id(column, self._distinct_row_count, self._sample.is_complete):
            return False
        if not self._counts.is_aggregated or column.naming.is_row_id or column.column_type == "number":
            return True
        # A category with one row of many trials is as frequent as those trials, if it occurs again.
        return bool(self._test_columns) and not self._is_shared_with_test(column)

    def _is_shared_with_test(self, column: ColumnProfile) -> bool:
        return grouping.is_shared_with_test(column, self._test_columns)

    def _find_exclusion_reason(self, column: ColumnProfile, row_time: TimeColumn | None) -> str | None:
        may_recur = self._counts.is_aggregated or column.is_declared
        if not may_recur and grouping.is_sequential_id(column) and not self._is_shared_with_test(column):
            return "it is an id assigned in file order"
        numbers = column.numbers if column.column_type == "number" else None
        if column.column_type == "time" and column.times:
            if row_time and time_column.is_same_time(column, row_time.column):
                return "it repeats the row time"
            if row_time and column.naming.is_recorded_date and time_column.is_later_than_row_time(column, row_time):
                return f"it is later than the row time {row_time.column.header!r}, so it is unknown at prediction time"
            numbers = column.times.seconds - (row_time.seconds if row_time else 0)
        reason = screening.find_leakage_reason(column, self._counts, numbers)
        if not reason and self._counts.is_aggregated and column.numbers is not None:
            return aggregated_rows.find_derived_reason(column.numbers, self._counts)
        return reason

    def _note_later_dates(self, dates: DateColumns) -> None:
        for date in dates.attributes:
            if dates.row_time and time_column.is_later_than_row_time(date.column, dates.row_time):
                text = (
                    f"{date.column.header!r} is later than the row time. Unless it is known in advance, like a due "
                    "date, it leaks the label: list it under data.ignore."
                )
                self._builder.add_note("data", text=text)

    def _note_ambiguous_names(self) -> None:
        for name in dict.fromkeys(self._sample.sources[0].columns):
            if not name:
                self._builder.add_note("data", text="Excluded a column with no name, such as an index.")
            elif name not in self._columns:
                self._builder.add_note("data", text=f"Excluded the columns named {name!r}: they share the name.")

    def _resolve_dates(self, inputs: Sequence[ColumnProfile], row_time: TimeColumn | None) -> list[TimeColumn]:
        dates = [column for column in inputs if column.column_type == "time"]
        known_formats = {date.times.formats[0] for date in dates if date.times and len(date.times.formats) == 1}
        if row_time:
            known_formats.add(row_time.spec.format)
        return [date_features.resolve_date_format(column, known_formats) for column in dates]

    def _report_invalid_cells(self, inputs: Sequence[ColumnProfile], dates: DateColumns) -> None:
        typed = [TypedColumn(column) for column in inputs if column.column_type == "number"]
        typed += [
            TypedColumn(date.column, date.spec, date_features.get_format_key(date.column)) for date in dates.attributes
        ]
        report_invalid_cells(self._builder, _PATH, self._sample, typed, self._read_training_batches)
        if self._test_sample is None:
            return
        test_typed = []
        for column in typed:
            decimal = self._test_columns[column.profile.name].decimal or column.profile.decimal
            test_typed.append(replace(column, profile=replace(column.profile, decimal=decimal)))
        read_batches = self._spec.model_copy(update={"id": ()}).read_batches
        report_invalid_cells(self._builder, _PATH, self._test_sample, test_typed, read_batches)
