"""A model stored in format 1 scores with current events."""

import pandas as pd
import pytest

import zoo
from tests.zoo.test_stored_formats import assert_predictions_match, fixture_root, read_expected_run  # noqa: F401


@pytest.mark.parametrize(("case", "as_of"), [("row_time", None), ("cutoff", "2024-03-07"), ("whole_log", None)])
def test_stored_export_with_its_own_log_gives_recorded_predictions(case, as_of, fixture_root):  # noqa: F811
    directory = fixture_root / case
    stored = zoo.load(directory / "export")
    logs = [directory / "log.csv"]
    if case == "row_time":
        log = pd.read_csv(directory / "log.csv", dtype=str)
        logs.append(log.sort_values("when")[len(log) // 2 :])
    for events in logs:
        model = stored.with_events(events, as_of=as_of)
        assert_predictions_match(model.predict(directory / "test.csv", check_drift=False), read_expected_run(directory))
