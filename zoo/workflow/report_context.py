"""Adds to a run's held-out rows the columns that a report groups by, and a sample of the training rows."""

import numpy as np

from zoo.artifacts.profile import ProfileRecord, assign_profile_bins
from zoo.workflow.profiling import fetch_training_profile, select_evenly
from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.late_labels import PeriodRates
from zoo_featurestore.dataset.parsed_files import ID_HASH
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.storage.array_file import PackWriter

MAX_SAMPLE_CELLS = 1 << 21  # rows times columns of the sample by which scoring detects training rows
MAX_SAMPLE_PARTITIONS = 16
HEAD_ROW_COUNT = 256  # the first rows are always in the sample, because users often try a model on them
SECONDS_PER_HOUR = 3600


class ReportContextWriter:
    """Writes arrays of `table` to `writer`, using the profile of its first validation `split`. None is exported."""

    def __init__(self, table: Table, split: Split, writer: PackWriter) -> None:
        self._table = table
        self._writer = writer
        profile = fetch_training_profile(table, split)
        record = ProfileRecord.deserialize(profile.meta)
        self._bin_lookups = {name: profile[name] for name in record.segment_columns}
        self.segment_names = {name: record.columns[name].bin_names for name in record.segment_columns}

    def write_rows(self, partition: int, rows: np.ndarray) -> None:
        """Write the segment bins, the hour and the group of the row indexes `rows` of `partition`."""
        spec = self._table.spec
        columns = self._table.columns
        for name, bin_lookup in self._bin_lookups.items():
            self._writer.add(f"segment/{name}", assign_profile_bins(columns[name][partition], bin_lookup)[rows])
        if spec.time:
            seconds = columns[spec.time.column].read_array(partition)[rows]
            self._writer.add("hour", seconds // SECONDS_PER_HOUR, narrow=True)
        if spec.group:
            self._writer.add("group", columns[spec.group].read_array(partition)[rows], narrow=True)

    def write_period_counts(self) -> None:
        """Write the (3, periods) array of each period's number, weight and positive weight, if rows have a time."""
        if self._table.spec.time:
            rates = PeriodRates.from_table(self._table)
            self._writer.add("period counts", np.array([rates.periods, rates.row_counts, rates.positive_counts], float))

    def write_training_sample(self) -> None:
        """Write a seeded sample of the training rows, in every single-valued column."""
        table = self._table
        names = [name for name in table.column_names if table.columns[name].type != "multi"]
        if table.spec.id:
            names.append(ID_HASH)
        partitions = sorted({0, *select_evenly(range(table.training_partition_count), MAX_SAMPLE_PARTITIONS)})
        rows_per_partition = min(PARTITION_ROWS, MAX_SAMPLE_CELLS // max(len(names), 1)) // len(partitions)
        generator = np.random.default_rng(list(b"sample"))
        for index in partitions:
            head_row_count = min(HEAD_ROW_COUNT, table.partition_sizes[0]) if index == 0 else 0
            sampled_rows = generator.permutation(table.partition_sizes[index])[:rows_per_partition]
            rows = np.union1d(sampled_rows, np.arange(head_row_count))
            for name in names:
                self._writer.add(f"sample/{name}", table.columns[name].read_array(index)[rows], narrow=True)
