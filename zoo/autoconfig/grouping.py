"""Finds the entity column whose rows must stay in one validation fold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from zoo.autoconfig import screening
from zoo.autoconfig.class_counts import ClassCounts
from zoo.autoconfig.column_types import ColumnProfile

MIN_GROUP_COUNT = 20
MIN_UNNAMED_GROUP_COUNT = 50  # for a column whose name does not say that it is an entity
MIN_TEST_OVERLAP = 0.2  # from this fraction of test rows with a known value on, the column is a feature
MAX_SEQUENCE_RUN = 10  # mean rows per value of a sorted id, above which it is an ordinary sort key


@dataclass(frozen=True)
class Grouping:
    """The `column` to write as `data.group`, and the `reason` for the user."""

    column: ColumnProfile
    reason: str


@dataclass(frozen=True)
class GroupingContext:
    """What is known about the rows apart from the candidate columns."""

    counts: ClassCounts
    test_columns: Mapping[str, ColumnProfile]  # empty with no test file
    is_complete: bool  # the samples hold all rows of the training and test files
    is_split_by_time: bool


def select_group(columns: Sequence[ColumnProfile], context: GroupingContext) -> Grouping | None:
    """Return the coarsest of `columns` that identifies an entity with several rows, if any does."""
    groupings = [Grouping(column, reason) for column in columns if (reason := _find_group_reason(column, context))]
    return min(
        groupings,
        key=lambda grouping: (not grouping.column.naming.is_entity, grouping.column.cardinality),
        default=None,
    )


def is_sequential_id(column: ColumnProfile) -> bool:
    """Return whether `column` is an id that is assigned in file order, like the order number of order lines."""
    if not column.naming.is_identifier or column.cardinality < MIN_GROUP_COUNT:
        return False
    if len(column.cells) > MAX_SEQUENCE_RUN * column.cardinality:
        return False
    if column.numbers is not None:
        return screening.is_sorted(column.numbers)
    return screening.is_sorted(column.codes.astype(float))  # codes follow first occurrence, so the runs are contiguous


def is_shared_with_test(column: ColumnProfile, test_columns: Mapping[str, ColumnProfile]) -> bool:
    """Return whether enough test rows have a value of `column` that training has seen."""
    test_column = test_columns.get(column.name)
    return test_column is not None and screening.measure_overlap(column, test_column) >= MIN_TEST_OVERLAP


def _find_group_reason(column: ColumnProfile, context: GroupingContext) -> str | None:
    if not _may_identify_entity(column):
        return None
    sizes = np.bincount(column.codes[~column.is_missing])
    has_repeats = sizes.max() > 1
    if 2 * sizes.max() > len(column.cells):
        return None
    if has_repeats and _has_constant_labels(column, context.counts):
        return "rows with the same value have the same label"
    if is_shared_with_test(column, context.test_columns):
        return None
    if _separates_files(column, context):
        return "the test file has none of its values"
    if context.is_split_by_time:
        return None
    # A sample of a large file may hold a single row of each entity.
    if column.naming.is_entity and (has_repeats or not context.is_complete):
        return "it identifies an entity that can have several rows"
    return "it is a sequential id with several rows per value" if has_repeats and is_sequential_id(column) else None


def _may_identify_entity(column: ColumnProfile) -> bool:
    min_count = MIN_GROUP_COUNT if column.naming.is_entity else MIN_UNNAMED_GROUP_COUNT
    if column.cardinality < min_count or column.is_missing.mean() > 0.5:
        return False
    if column.column_type == "number":
        return column.is_integer and not (column.naming.is_quantity or column.is_declared or column.is_formatted_amount)
    return column.column_type == "level"


def _separates_files(column: ColumnProfile, context: GroupingContext) -> bool:
    """Return whether the values of `column` repeat within the training file, and never across the two files."""
    test_column = context.test_columns.get(column.name)
    if test_column is None or not context.is_complete or column.column_type != "level" or len(test_column.cells) < 50:
        return False
    if context.is_split_by_time and not column.naming.is_entity:
        return False  # later rows have new values of anything short-lived, and a split by time reproduces that
    return column.cardinality < 0.7 * len(column.cells) and screening.measure_overlap(column, test_column) == 0


def _has_constant_labels(column: ColumnProfile, counts: ClassCounts) -> bool:
    """Return whether values of `column` with both classes are at most a tenth as frequent as by chance.

    Of n independent rows at the positive rate p, both classes occur with probability 1 - p^n - (1 - p)^n.
    """
    if counts.is_aggregated:
        return False
    is_present = ~column.is_missing
    codes = column.codes[is_present]
    is_positive = counts.positives[is_present] > 0
    sizes = np.bincount(codes)
    positive_counts = np.bincount(codes, is_positive)
    mixed_count = np.count_nonzero((positive_counts > 0) & (positive_counts < sizes))
    rate = is_positive.mean()
    repeated_sizes = sizes[sizes > 1]
    expected_count = (1 - rate**repeated_sizes - (1 - rate) ** repeated_sizes).sum()
    return bool(expected_count >= 10 and mixed_count <= 0.1 * expected_count)
