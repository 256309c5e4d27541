"""The labelled rows of one evaluation period, streamed from a table's training files."""

from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from zoo.evaluation.backtest.schedule import EvaluationPeriod
from zoo_featurestore.dataset.duplicates import combine_hashes
from zoo_featurestore.dataset.parsed_files import hash_ids
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.readers import locate, times
from zoo_featurestore.readers.raw_batch import RawBatch, iter_raw_batches
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source, SourceProvider
from zoo_featurestore.storage.cache import compute_content_key


@dataclass(frozen=True)
class RowSample:
    """A `fraction` of the rows drawn with `seed`, or all other rows if `is_complement`.

    Rows with equal `key_columns` are drawn together. Without any, each row is drawn by its index.
    """

    fraction: float
    seed: int
    key_columns: tuple[str, ...]
    is_complement: bool = False

    def compute_mask(self, batch: RawBatch) -> np.ndarray:
        """Return whether each row of `batch` is selected."""
        keys = hash_ids(batch, self.key_columns) if self.key_columns else np.asarray(batch.row_indices)
        is_drawn = combine_hashes(np.full(len(keys), self.seed), keys) < self.fraction * 2.0**64
        return ~is_drawn if self.is_complement else is_drawn


@dataclass(frozen=True)
class PeriodRows(SourceProvider):
    """The rows of the training files of `table` whose times lie in `period`, or a `sample` of those."""

    table: Table
    period: EvaluationPeriod
    sample: RowSample | None = None

    def open_sources(self, spec: FileSpec, expected: Collection[str]) -> list[Source]:
        """Return one source for each training file, read under `spec`, whose header has the `expected` columns."""
        parts = locate.open_sources(self.table.spec.train, self.table.data_directory, spec, expected, "data.train")
        return [_PeriodSource(part, self.period, self.sample) for part in parts]


class _PeriodSource(Source):
    """The rows of `part` in `period` and in `sample`."""

    def __init__(self, part: Source, period: EvaluationPeriod, sample: RowSample | None) -> None:
        role = "training" if sample and sample.is_complement else "evaluated"
        super().__init__(f"the {role} rows of {part.name}", part.header, part.spec)
        self.columns = part.columns
        self.decimal = part.decimal
        self.is_pandas = part.is_pandas
        self.absent_columns = part.absent_columns
        self.has_implicit_row_ids = part.has_implicit_row_ids
        self._part = part
        self._period = period
        self._sample = sample

    def compute_digest(self) -> str:
        """Return a digest of the part's content and of the selection."""
        sample = self._sample and astuple(self._sample)
        return compute_content_key(self._part.compute_digest(), self._period.origin, self._period.stop, sample)

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        return self._part.get_column_type(column)

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        time_spec = self.spec.time
        assert time_spec
        key_columns = self._sample.key_columns if self._sample else ()
        for batch in iter_raw_batches(self._part, {*requested_columns, time_spec.column, *key_columns}):
            seconds = batch.convert_column(time_spec.column, partial(times.parse_times, spec=time_spec)).values
            mask = (seconds >= self._period.origin) & (seconds < self._period.stop)
            if self._sample:
                mask &= self._sample.compute_mask(batch)
            selected = batch.filter_rows(pa.array(mask))
            if len(selected):
                yield {column: selected.batch[column] for column in requested_columns}
