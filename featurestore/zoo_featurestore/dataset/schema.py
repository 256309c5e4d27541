"""A recipe's `[data]` table, and the rows that it selects from a source."""

from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, model_validator

from zoo_featurestore.dataset.labels import LabelDecoder, find_missing_labels, split_trials
from zoo_featurestore.durations import Duration, parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.labels.schema import EventLabelSpec
from zoo_featurestore.readers import cells, times
from zoo_featurestore.readers.raw_batch import RawBatch, iter_raw_batches
from zoo_featurestore.readers.schema import Expression, FileSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.settings import Name, Names, OneOrMany, Settings, normalize_name
from zoo_featurestore.sql.expressions import find_referenced_columns

type UnlabelledHandler = Callable[[RawBatch], object]

MAX_WEIGHT = 1e9
# TOML and `--set` give `positive = 2` as a number and `positive = true` as a boolean.
LabelValue = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
# TOML and `--set` give an unquoted time as a date, a datetime or a number.
TimeText = Annotated[
    str, BeforeValidator(lambda value: str(value) if type(value) is int or isinstance(value, date) else value)
]


def _is_unset(value: object) -> bool:
    return not value


class LabelExpression(Settings):
    """A label computed by the SQL expression `expr`."""

    expr: Expression


class DataSpec(FileSpec):
    """The training and test files, and the roles of their columns."""

    train: Any = Field(description="A file, a directory of parts or a glob.")
    test: Any = None
    label: str | LabelExpression
    positive: LabelValue | None = Field(None, description="The label value of the positive class.")
    trials: Name | None = Field(None, description="Trials per row; the label then counts the positives among them.")
    id: OneOrMany[str] = ()
    prediction: str | None = Field(None, description="Header of the probability; by default the label's.")
    categorical: Names | None = Field(None, description="By default, every column that has no other role.")
    ignore: Names = ()
    group: Name | None = Field(None, description="Rows that share its value are never split between folds.")
    weight: Name | None = None
    where: Expression | None = Field(None, description="Train only on rows for which this is true.")
    context_label: str | None = Field(None, description="Rows with this label are neither trained on nor scored.")
    negative_rate: float = Field(1.0, gt=0, le=1, description="The share of negatives that the log has kept.")
    last_periods: int | None = Field(None, ge=1, description="Train only on the latest periods.")
    horizon: Duration | None = Field(
        None, description="A label covers this long from its row's time, and is known afterwards.", exclude_if=_is_unset
    )
    lag: Duration | None = Field(None, description="The age of the event logs in production.", exclude_if=_is_unset)
    origin: TimeText | None = Field(
        None, description="The time of the fit; by default, the end of the data.", exclude_if=_is_unset
    )
    entity: Names = Field((), description="The columns that identify what is predicted.", exclude_if=_is_unset)
    fixed: dict[Name, bool | int | float | str] = Field(
        {}, description="The value that a column has in every row to score.", exclude_if=_is_unset
    )
    labels: EventLabelSpec | None = Field(None, description="Filled in from [labels].", exclude_if=_is_unset)

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.last_periods and not self.time:
            raise ValueError("last_periods needs a time column")
        if self.trials:
            for key in ("positive", "weight"):
                if getattr(self, key) is not None:
                    raise ValueError(f"{key} cannot be combined with trials, which gives each row's class counts")
            if isinstance(self.label, str) and normalize_name(self.label) == self.trials:
                raise ValueError(f"trials and label must be different columns, but both are {self.trials!r}")
        for column in (*(self.categorical or ()), *self.multi, self.group, self.time and self.time.column):
            if column in self.outcome_columns:
                raise ValueError(f"{column!r} gives the label, so it cannot also be a feature, the group or the time")
        return self

    @model_validator(mode="after")
    def _check_time_model(self) -> Self:
        if not self.time and (self.horizon_seconds or self.origin):
            raise ValueError(f"{'origin' if self.origin else 'horizon'} needs a time column: set data.time")
        if outcomes := set(self.entity) & set(self.outcome_columns):
            raise ValueError(f"{min(outcomes)!r} gives the label, so it cannot also be an entity column")
        for column in self.entity:
            if self.get_column_type(column) != "level":
                raise ValueError(f"the entity column {column!r} must be categorical, not numeric, multi or the time")
        self.parse_origin()
        return self

    @property
    def horizon_seconds(self) -> int:
        """The `horizon` in seconds; 0 if it is unset."""
        return parse_duration(self.horizon) if self.horizon else 0

    @property
    def checks_maturity(self) -> bool:
        """Whether rows can be immature: there is a positive `horizon`, or an `origin`."""
        return bool(self.horizon_seconds or self.origin)

    @property
    def lag_seconds(self) -> int:
        """The `lag` in seconds; 0 if it is unset."""
        return parse_duration(self.lag) if self.lag else 0

    def parse_origin(self) -> int | None:
        """Return `origin` in seconds since 1970, on the clock of the time column, or None if it is unset."""
        if not self.origin or not self.time:
            return None
        seconds = times.parse_times(pa.array([self.origin]), self.time).values[0]
        if np.isnan(seconds):
            raise ValueError(f"origin must be a time such as '2025-10-06' or '2025-10-06 12:00', not {self.origin!r}")
        return int(seconds)

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        """The columns that the label derives from. They are never stored, so no feature can read them."""
        names = [self.label] if isinstance(self.label, str) else find_referenced_columns(self.label.expr)
        return (*map(normalize_name, names), *filter(None, [self.trials]))

    @property
    def label_columns(self) -> list[str]:
        """The columns that determine a row's label, its weight, and whether `where` selects it."""
        return [
            *self.outcome_columns,
            *filter(None, [self.weight]),
            *map(normalize_name, find_referenced_columns(self.where) if self.where else ()),
        ]

    @property
    def prediction_header(self) -> str:
        """The header of the probability column in prediction files."""
        return self.prediction or (self.label if isinstance(self.label, str) else "probability")

    def read_labelled_batches(
        self, source: Source, requested_columns: Collection[str], on_unlabelled: UnlabelledHandler | None = None
    ) -> Iterator[tuple[RawBatch, np.ndarray, np.ndarray | None]]:
        """Yield the `requested_columns` of the rows of `source` that pass `where`, their int8 labels and weights.

        With `trials`, an input row occurs once for each class that it counts, with that count as its weight.
        Rows with an empty label go to `on_unlabelled`, and are refused without it.
        """
        return self.decode_labels(self.read_batches(source, {*requested_columns, *self.label_columns}), on_unlabelled)

    def decode_labels(
        self, batches: Iterable[RawBatch], on_unlabelled: UnlabelledHandler | None = None
    ) -> Iterator[tuple[RawBatch, np.ndarray, np.ndarray | None]]:
        """Yield what `read_labelled_batches` does, from `batches` that have the `label_columns`."""
        decoder = LabelDecoder(self.positive)
        for batch in batches:
            if self.where:
                batch = batch.filter_rows(self._evaluate_condition(batch, self.where))
            if not len(batch):
                continue
            name = normalize_name(self.label) if isinstance(self.label, str) else self.label.expr
            values = batch.batch[name] if isinstance(self.label, str) else batch.evaluate_expression(name, "data.label")
            if on_unlabelled and self.positive != "":
                is_missing = pa.array(find_missing_labels(batch, name, values, self.positive))
                if is_missing.true_count:
                    on_unlabelled(batch.filter_rows(is_missing))
                    batch = batch.filter_rows(pc.invert(is_missing))
                    values = values.filter(pc.invert(is_missing))
                if not len(batch):
                    continue
            if not self.trials:
                yield batch, decoder.decode_labels(batch, name, values), self._read_weights(batch)
                continue
            expanded, label, weight = split_trials(batch, name, values, self.trials)
            if len(expanded):
                yield expanded, label, weight

    def read_batches(self, source: Source, requested_columns: Collection[str]) -> Iterator[RawBatch]:
        """Yield the `requested_columns` and the ids of `source`, without the rows that have `context_label`."""
        label_column = None
        if self.context_label and self.outcome_columns[0] in source.columns:
            label_column = self.outcome_columns[0]
            requested_columns = {*requested_columns, label_column}
        for batch in iter_raw_batches(source, requested_columns, self.id):
            if label_column:
                labels = batch.convert_column(label_column, cells.read_texts)
                batch = batch.filter_rows(pc.not_equal(labels, self.context_label))
            if len(batch):
                yield batch

    @staticmethod
    def _evaluate_condition(batch: RawBatch, condition: str) -> pa.Array:
        values = batch.evaluate_expression(condition, "data.where")
        if not pa.types.is_boolean(values.type):
            raise UserError(f"data.where: {condition!r} must be true or false, and is {values.type}.")
        return values

    def _read_weights(self, batch: RawBatch) -> np.ndarray | None:
        if not self.weight:
            return None
        weight = batch.read_numbers(self.weight)
        is_valid = (weight >= 0) & (weight <= MAX_WEIGHT)
        if not is_valid.all():
            index = int(is_valid.argmin())
            raise UserError(
                f"{batch.source.locate_row(batch.row_indices[index])}: the weight {self.weight!r} must be a number "
                f"from 0 to a billion, and is {weight[index]:g}."
            )
        return weight
