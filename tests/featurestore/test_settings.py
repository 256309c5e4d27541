"""The validation of recipe tables."""

import pytest
from pydantic import Field

from zoo_featurestore.errors import UserError
from zoo_featurestore.settings import Settings


class ExampleSettings(Settings):
    spans: int = Field(5, ge=2)
    column: str | None = None
    shuffle: bool = True


def test_settings_unset_a_key_for_which_false_is_invalid():
    parsed = ExampleSettings.parse({"spans": False, "column": False, "shuffle": False}, "example")
    assert parsed == ExampleSettings(spans=5, column=None, shuffle=False)


def test_settings_report_other_errors_beside_a_false_key():
    with pytest.raises(UserError, match=r"example: spans: .*not 1"):
        ExampleSettings.parse({"spans": 1, "column": False}, "example")
    with pytest.raises(UserError, match="unknown key 'span'"):
        ExampleSettings.parse({"span": False}, "example")
