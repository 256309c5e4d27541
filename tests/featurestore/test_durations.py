"""Parsing and formatting of durations."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_featurestore.durations import describe_duration, format_duration, parse_duration
from zoo_featurestore.errors import UserError


@pytest.mark.parametrize(
    ("text", "seconds", "description"),
    [("2w", 1_209_600, "14 days"), ("1.5d", 129_600, "36 hours"), ("1m", 60, "1 minute"), ("0d", 0, "0 days")],
)
def test_parse_duration_reads_each_unit(text, seconds, description):
    assert parse_duration(text) == seconds
    assert describe_duration(seconds) == description


@pytest.mark.parametrize("text", ["60", "-1d", "3M", "", "0.5s", "99999d"])
def test_parse_duration_refuses_invalid_text(text):
    with pytest.raises(UserError, match="duration"):
        parse_duration(text)


@settings(derandomize=True, max_examples=50)
@given(st.integers(0, 10**9))
def test_format_duration_round_trips(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
