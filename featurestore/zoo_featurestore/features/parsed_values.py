"""Numbers parsed from the text of a categorical column. By default a cell that cannot be parsed is an error."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from zoo_featurestore.columns.column import infer_column_type
from zoo_featurestore.columns.dictionary import OverlayDictionary
from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.readers import cells, times
from zoo_featurestore.readers.datetimes import parse_format_1_time
from zoo_featurestore.readers.raw_batch import InvalidLevelError
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.settings import Name
from zoo_featurestore.storage.array_file import Pack

_TWO_DIGIT_YEAR_END = int(np.datetime64("2041-01-01", "s").astype(np.int64))
_SECONDS_PER_CENTURY = 36_525 * times.SECONDS_PER_DAY
_POINT_GROUPED = r"^-?[1-9]\d{0,2}\.\d{3}$"


@dataclass(frozen=True)
class ParsingSettings:
    """How the training data writes numbers and times, as `fit` records it."""

    decimal: str = "."
    has_points: bool = False  # whether any training level contains a point
    zone: str = "UTC"
    is_format_1: bool = False  # such a state records no settings

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the settings in a state's metadata `stored`."""
        if "parsing" not in stored:
            return cls(is_format_1=True)
        parsing = stored["parsing"]
        return cls(parsing.get("decimal", "."), parsing.get("has_points", False), parsing.get("zone", "UTC"))

    def serialize(self) -> dict[str, Any]:
        """Return the settings as JSON, under the keys of the stored format."""
        return {"parsing": {"decimal": self.decimal, "has_points": self.has_points, "zone": self.zone}}


class ParsedLevel(Feature):
    """Base of the kinds that parse the text of the column `of`."""

    of: Name

    @abstractmethod
    def parse_texts(self, texts: pa.Array, settings: ParsingSettings) -> cells.ParsedCells:
        """Parse `texts` under `settings`."""

    @abstractmethod
    def parse_format_1_text(self, text: str) -> float:
        """Return the value, or NaN, that a format-1 model was trained with for `text`."""

    @abstractmethod
    def describe_invalid_text(self, text: str, settings: ParsingSettings) -> str:
        """Return "holds <text>, <cause>. <fix>" for a `text` that `parse_texts` rejects."""

    def parse_column(self, part: Part, settings: ParsingSettings) -> np.ndarray:
        """Return the float64 value of `of` for each row of `part`, or raise `InvalidLevelError`."""
        codes = part.of_type(self.of, "level")
        texts = cells.read_texts(pa.array(part.decoded(self.of)))
        dictionary = part.get_dictionary(self.of)
        values = np.empty(len(codes))
        rows = np.arange(len(codes))
        if settings.is_format_1 and isinstance(dictionary, OverlayDictionary):
            is_stored = codes < len(dictionary.base)
            values[is_stored] = cells.convert_distinct(texts.filter(is_stored), self._parse_format_1_texts)
            rows = rows[~is_stored]
            texts = texts.take(rows)
        parsed = self.parse_texts(texts, settings)
        if parsed.invalid.any():
            index = int(parsed.invalid.argmax())
            text = texts[index].as_py()
            problem = f"{self.describe_invalid_text(text, settings)}. To read it as empty, list it under data.missing"
            raise InvalidLevelError(self.of, int(rows[index]), text, problem)
        values[rows] = parsed.values
        return values

    def _parse_format_1_texts(self, texts: pa.Array) -> np.ndarray:
        return np.array([self.parse_format_1_text(text) for text in texts.to_pylist()], np.float64)


class Ordinal(ParsedLevel):
    """The numeric value of the categorical column `of`. Codes that are assigned in sequence indicate age."""

    non_numeric: Literal["error", "missing"] = Field("error", description="The result for a code such as A17.")

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return [self.of]

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Record the decimal mark of `rows`, and whether any training level contains a point."""
        dictionary = rows.get_dictionary(self.of)
        has_points = False
        if rows.data and dictionary is not None and not dictionary.width:
            has_points = pc.match_substring(dictionary.get_texts(), ".").true_count > 0
        decimal = rows.data.decimal if rows.data else None
        rows.state.meta |= ParsingSettings(decimal=decimal or ".", has_points=has_points).serialize()
        return {}

    def parse_texts(self, texts: pa.Array, settings: ParsingSettings) -> cells.ParsedCells:
        """Parse `texts` as numbers. An ambiguous number is invalid, whatever `non_numeric` is."""
        parsed = cells.parse_numbers(texts, settings.decimal)
        if parsed.invalid.any() and (self.non_numeric == "missing" or settings.is_format_1):
            # A number with the other decimal mark is a misread value, not a new code.
            other_decimal = "," if settings.decimal == "." else "."
            is_non_numeric = parsed.invalid & cells.parse_numbers(texts, other_decimal).invalid
            parsed.values[is_non_numeric] = np.nan
            parsed = replace(parsed, invalid=parsed.invalid & ~is_non_numeric)
        is_fractional = parsed.values > np.floor(parsed.values)
        if settings.has_points or not is_fractional.any():
            return parsed
        # In a column of integers, `1.018` is more likely a grouped 1018 than a fraction.
        is_grouped = pc.match_substring_regex(texts, _POINT_GROUPED).to_numpy(zero_copy_only=False)
        return replace(parsed, invalid=parsed.invalid | (is_fractional & is_grouped))

    def parse_format_1_text(self, text: str) -> float:
        """Return the value of `text` if it has only digits, and otherwise NaN."""
        return float(text) if text.isdecimal() and len(text) < 20 else np.nan

    def describe_invalid_text(self, text: str, settings: ParsingSettings) -> str:
        """Return why `text` is not a number, and the fix."""
        fix = "Write it in plain digits"
        if self.non_numeric == "error" and not settings.is_format_1:
            fix += ', or set non_numeric = "missing" in the feature if codes may contain letters'
        return f"holds {text[:60]!r}, which is not clearly a number. {fix}"

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that parses `of` under the settings in `state`."""
        settings = ParsingSettings.deserialize(state.meta)
        return lambda part: self.parse_column(part, settings)


class Elapsed(ParsedLevel):
    """Days from the time in the text column `of`, such as a sign-up, to the time column `until`; else since 1970."""

    format: str | None = Field(None, description="As in data.time.")
    until: Name | None = Field(None, description="The time column.")

    def inputs(self) -> Sequence[str]:
        """Return `of`, and `until` if it is set."""
        return [self.of, self.until] if self.until else [self.of]

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Record the time zone of `rows`."""
        time = rows.data.time if rows.data else None
        rows.state.meta |= ParsingSettings(zone=time.zone if time else "UTC").serialize()
        return {}

    def _build_time_spec(self, settings: ParsingSettings) -> TimeSpec:
        return TimeSpec(column=self.of, format=self.format, zone=settings.zone)

    def parse_texts(self, texts: pa.Array, settings: ParsingSettings) -> cells.ParsedCells:
        """Parse `texts` as seconds since 1970. A two-digit year after 40 is in the 20th century."""
        parsed = times.parse_times(texts, self._build_time_spec(settings))
        is_distant = parsed.values >= _TWO_DIGIT_YEAR_END
        if is_distant.any() and not settings.is_format_1:  # strptime reads the birth date 6/16/55 as 2055
            has_full_year = pc.match_substring_regex(texts, r"\d{4}").to_numpy(zero_copy_only=False)
            parsed.values[is_distant & ~has_full_year] -= _SECONDS_PER_CENTURY
        return parsed

    def parse_format_1_text(self, text: str) -> float:
        """Return the seconds since 1970 that format 1 read from `text`, or NaN."""
        return parse_format_1_time(text, self.format)

    def describe_invalid_text(self, text: str, settings: ParsingSettings) -> str:
        """Return why `text` is not a time, and the fix."""
        return times.describe_invalid_time(text, self._build_time_spec(settings), "the feature's format")

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that computes the days under the settings in `state`."""
        settings = ParsingSettings.deserialize(state.meta)

        def compute_days(part: Part) -> np.ndarray:
            is_time = infer_column_type(part[self.of]) == "time"
            start = part[self.of] if is_time else self.parse_column(part, settings)
            seconds = part.of_type(self.until, "time") - start if self.until else start
            return seconds / times.SECONDS_PER_DAY

        return compute_days
