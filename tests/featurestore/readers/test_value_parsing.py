"""Numbers and times in the spellings that users' files have."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from zoo_featurestore.readers import cells, times
from zoo_featurestore.readers.schema import TimeSpec

AMOUNTS = {
    "$84,835.00": 84835,
    "-$5": -5,
    "$-5": -5,
    "($5.00)": -5,
    "$ (1,200.50)": -1200.5,
    "$ -": 0,
    "1.234,50 €": 1234.5,
    "12,5\u00a0zł": 12.5,
    "R$ 1.234,50": 1234.5,
    "CHF 1'234.50": 1234.5,
    "7.25 NZD": 7.25,
    "₹12,34,567": 1234567,
    "$1,234": 1234,
    "29.4%": 0.294,
    "-3,5 %": -0.035,
}


@pytest.mark.parametrize(("cell", "expected"), AMOUNTS.items())
def test_parse_numbers_reads_amounts_and_percentages(cell, expected):
    for decimal in (None, "."):
        assert cells.read_numbers(pa.array([cell]), decimal).tolist() == [expected]


@pytest.mark.parametrize("cell", ["1,234", "1.234 €", "1,234 €", "SKU 12", "TOP10", "$", "5%%", "$5%", "1e3%", "inf%"])
def test_parse_numbers_flags_ambiguous_and_invalid_cells(cell):
    assert cells.parse_numbers(pa.array(["1", cell], pa.large_string()), None).invalid.tolist() == [False, True]


def test_parse_numbers_flags_an_amount_whose_column_contradicts_the_decimal_mark():
    assert cells.parse_numbers(pa.array(["12,50 €", "1.234 €"]), ".").invalid.tolist() == [False, True]
    assert cells.read_numbers(pa.array(["12,50 €", "1.234 €"]), ",").tolist() == [12.5, 1234]


def test_parse_numbers_separates_missing_invalid_and_spreadsheet_errors():
    column = pa.array(["1.5", "", None, "#DIV/0!", "oops"] * 20)
    parsed = cells.parse_numbers(column, ".")
    np.testing.assert_array_equal(parsed.values[:5], [1.5, *[np.nan] * 4])
    assert parsed.invalid.tolist() == [False, False, False, False, True] * 20
    assert parsed.spreadsheet_error.tolist() == [False, False, False, True, False] * 20
    with pytest.raises(cells.CellError) as raised:
        cells.read_numbers(column, ".")
    assert raised.value.row == 4


@pytest.mark.parametrize(
    ("cell", "format", "zoned"),
    [
        ("6/16/24 16:30", "%m/%d/%Y %H:%M", False),
        ("06/16/2024 16:30", "%m/%d/%y %H:%M", False),
        ("16-June-24 16:30", "%d-%b-%y %H:%M", False),
        ("June 16th, 2024 4:30 PM", None, False),
        ("2024/6/16 16:30", "%d.%m.%Y", False),
        ("2024-06-16 12:30:00 EDT", None, True),
        ("2024-06-16 16:30:00 UTC", None, True),
        ("2024-06-16 18:30 GMT+2", None, True),
        ("2024-06-16 18:30:00 Europe/Paris", None, True),
        ("2024-06-16T18:30:00+02:00[Europe/Paris]", None, True),
        ("Sun, 16 Jun 2024 16:30:00 GMT", None, True),
        ("Sun Jun 16 09:30:00 PDT 2024", None, True),
        ("06/16/2024 12:30 PM EDT", "%m/%d/%Y %I:%M %p", True),
        ("06/16/2024 12:30 EDT", "%m/%d/%Y %H:%M %Z", True),
        ("1718555400000", "epoch", True),
    ],
)
def test_parse_times_reads_each_spelling_as_one_instant(cell, format, zoned):
    spec = TimeSpec(column="at", format=format)
    assert times.read_seconds(pa.array([cell]), spec)[0] == datetime(2024, 6, 16, 16, 30, tzinfo=UTC).timestamp()
    assert times.has_utc_offset(pa.array([cell]), spec) == zoned


def test_parse_times_needs_the_recipe_zone_for_an_ambiguous_abbreviation():
    column = pa.array(["2024-01-10 12:00:00 IST"])
    with pytest.raises(cells.CellError) as raised:
        times.read_seconds(column, TimeSpec(column="at"))
    assert "'IST'" in raised.value.problem and "time.zone" in raised.value.problem
    local = times.read_seconds(column, TimeSpec(column="at", zone="Asia/Kolkata"))
    assert local[0] == datetime(2024, 1, 10, 12, tzinfo=UTC).timestamp()


def test_parse_times_flags_only_the_impossible_date():
    days = np.arange("2023-01-01", "2024-03-01", dtype="datetime64[D]")
    column = [day.strftime("%m/%d/%Y") for day in days.tolist()] + ["", "02/29/2023"]
    parsed = times.parse_times(pa.array(column), TimeSpec(column="at", format="%m/%d/%Y"))
    np.testing.assert_array_equal(parsed.values, [*days.astype("datetime64[s]").astype(int), np.nan, np.nan])
    assert np.flatnonzero(parsed.invalid).tolist() == [len(column) - 1]


def test_parse_numbers_reads_full_width_digits_but_not_superscripts():
    parsed = cells.parse_numbers(pa.array(["１３６７．９２", "－５", "５０％", "５²"]), ".")
    np.testing.assert_array_equal(parsed.values, [1367.92, -5, 0.5, np.nan])


def test_read_counts_takes_a_comma_as_digit_grouping():
    assert cells.read_counts(pa.array(["1,424", "7", "1,000,000"]), None).tolist() == [1424, 7, 10**6]


def test_read_seconds_explains_a_date_among_day_counts():
    with pytest.raises(cells.CellError) as raised:
        times.read_seconds(pa.array(["2024-02-20"]), TimeSpec(column="at", format="days"))
    assert "count of days" in raised.value.problem
