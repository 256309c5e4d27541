"""Typed records of the JSON metadata in parsed files, tables and splits. Stored keys appear only here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from zoo_featurestore.storage.array_checks import check_array


class PeriodCounts(NamedTuple):
    """The training rows and the positive training rows in one period."""

    period: int
    row_count: int
    positive_count: int


@dataclass(frozen=True)
class RowCounts:
    """The rows that parsing one or more files stored, and the input rows that it did not store."""

    stored: int = 0
    excluded: int = 0  # by data.where, data.trials or data.context_label
    empty: int = 0

    def __add__(self, other: RowCounts) -> RowCounts:
        return RowCounts(self.stored + other.stored, self.excluded + other.excluded, self.empty + other.empty)

    def serialize(self) -> dict[str, Any]:
        """Return the stored JSON."""
        return {"stored": self.stored, "excluded": self.excluded, "empty": self.empty}

    @classmethod
    def deserialize(cls, content: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` stored as `content`."""
        return cls(content["stored"], content["excluded"], content["empty"])


class UnlabelledRows(NamedTuple):
    """Rows of a parsed file that have an empty label, and so must be immature. Times are seconds since 1970."""

    row_count: int
    first_time: int
    last_time: int
    first_row: int  # the index in the source of a row at `first_time`

    @classmethod
    def from_times(cls, times: np.ndarray, row_indices: Sequence[int] | np.ndarray) -> Self:
        """Summarize the rows of one batch, which have `times` and `row_indices`."""
        return cls(len(times), int(times.min()), int(times.max()), int(row_indices[int(times.argmin())]))

    @classmethod
    def read_all(cls, content: Mapping[str, Any]) -> list[Self]:
        """Return the records that `serialize_all` stored in `content`."""
        return [cls(*record) for record in content["unlabelled"]]

    @staticmethod
    def serialize_all(records: Sequence[UnlabelledRows]) -> dict[str, Any]:
        """Return the stored JSON of `records`."""
        return {"unlabelled": records}


class Maturity(NamedTuple):
    """The origin of a table in seconds since 1970, a phrase for where it comes from, and the rows that it excludes."""

    origin: int
    origin_source: str
    immature_count: int


class PurgeBounds(NamedTuple):
    """A row of period p may read the periods before `earlier_stops[p]`, and those from `later_starts[p]` on.

    The last element of each is for prediction rows, which read every period.
    """

    earlier_stops: tuple[int, ...]
    later_starts: tuple[int, ...]

    @classmethod
    def deserialize(cls, content: Sequence[Sequence[int]] | None, period_count: int) -> Self | None:
        """Return the bounds of `period_count` periods stored as `content`, if any, or raise `CorruptFileError`."""
        if content is None:
            return None
        check_array(
            "purge", np.array(content), dtype=np.int64, shape=[2, period_count + 1], minimum=0, maximum=period_count
        )
        return cls(tuple(content[0]), tuple(content[1]))


@dataclass(frozen=True)
class TableMetadata:
    """The summary of a table's training rows, or of its test rows, which have no periods."""

    row_count: int
    parsed_counts: RowCounts
    warnings: tuple[str, ...] = ()
    periods: tuple[PeriodCounts, ...] = ()  # in time order
    class_totals: tuple[float, ...] | None = None  # negative and positive trials; None unless the rows are aggregated
    has_repeated_ids: bool = False  # recorded only for aggregated rows, before sharding repeats every id
    maturity: Maturity | None = None  # None without a horizon or an origin

    def serialize(self) -> dict[str, Any]:
        """Return the stored JSON."""
        return {
            "rows": self.row_count,
            "parsed": self.parsed_counts.serialize(),
            "notes": self.warnings,
            "periods": self.periods,
            "trials": self.class_totals,
            "repeated_ids": self.has_repeated_ids,
        } | ({"maturity": self.maturity} if self.maturity else {})

    @classmethod
    def deserialize(cls, content: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` stored as `content`."""
        return cls(
            row_count=content["rows"],
            parsed_counts=RowCounts.deserialize(content["parsed"]),
            warnings=tuple(content["notes"]),
            periods=tuple(PeriodCounts(*counts) for counts in content["periods"]),
            class_totals=tuple(content["trials"]) if content["trials"] else None,
            has_repeated_ids=content["repeated_ids"],
            maturity=Maturity(*content["maturity"]) if "maturity" in content else None,
        )


@dataclass(frozen=True)
class SplitMetadata:
    """The summary of a split. Models that replay history export it, so its keys are part of format 1."""

    seed: int
    period_count: int
    is_time_ordered: bool  # False if the periods are seeded folds
    negative_rate: float
    role_counts: list[list[int]]  # (partitions, roles)
    class_weights: tuple[float, float]  # the total weight of the negative and of the positive training rows
    is_weighted: bool  # whether rows have weights, or negatives were down-sampled
    purge: PurgeBounds | None = None  # None without a horizon, or if the periods are folds
    entity_count: int = 0  # with a horizon, the cardinality of the entity column, if there is one

    def serialize(self) -> dict[str, Any]:
        """Return the stored JSON."""
        return {
            "seed": self.seed,
            "periods": self.period_count,
            "ordered": self.is_time_ordered,
            "negative_rate": self.negative_rate,
            "counts": self.role_counts,
            "totals": self.class_weights,
            "weighted": self.is_weighted,
        } | ({"purge": self.purge, "entities": self.entity_count} if self.purge or self.entity_count else {})

    @classmethod
    def deserialize(cls, content: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` stored as `content`."""
        negative_weight, positive_weight = content["totals"]
        return cls(
            seed=content["seed"],
            period_count=content["periods"],
            is_time_ordered=content["ordered"],
            negative_rate=content["negative_rate"],
            role_counts=content["counts"],
            class_weights=(negative_weight, positive_weight),
            is_weighted=content["weighted"],
            purge=PurgeBounds.deserialize(content.get("purge"), content["periods"]),
            entity_count=content.get("entities", 0),
        )
