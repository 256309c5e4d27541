"""Generated impressions, and one feature computed over them, for comparison with reference implementations."""

import numpy as np
import pandas as pd

from tests.featurestore.stores import concatenate_column, create_final_split, open_store

DAYS = (0, 1, 2, 4, 5)  # one day has no rows
WINDOWS = [("other_periods", None), ("previous_period", None), ("past", None), ("past", 2)]


def generate_impressions(row_count=240, seed=0, days=DAYS):
    """Return unsorted impressions on `days`."""
    rng = np.random.default_rng(seed)
    seconds = np.resize(days, row_count) * 86_400 + rng.integers(86_400, size=row_count)
    return pd.DataFrame(
        {
            "when": pd.Timestamp("2024-02-27") + pd.to_timedelta(seconds, "s"),
            "user": rng.geometric(0.08, row_count).astype(str),
            "site": rng.choice(["a", "b", "c", ""], row_count),
            "price": np.where(rng.random(row_count) < 0.2, np.nan, rng.normal(5, 40, row_count)),
            "w": rng.integers(0, 20, row_count) / 4,
            "click": np.r_[0, 1, rng.random(row_count - 2) < 0.3].astype(int),
        }
    )


class FeatureCase:
    """The `column` of the feature `definition`, and its `rows` as a frame with a `period` column, test rows last."""

    def __init__(self, directory, definition, train=None, **data):
        train = generate_impressions() if train is None else train
        test = generate_impressions(40, 9, days=[6]).drop(columns="click")
        data = {"train": train, "test": test, "label": "click", "time": "when", "numeric": "price"} | data
        if "window" in definition:
            definition = {"by": "user"} | definition
        self.store = open_store(directory, data, {"f": definition})
        self.split = create_final_split(self.store)
        self.column = self.store.load_columns(["f"], self.split)["f"]
        self.rows = pd.concat([train, test], ignore_index=True)
        self.rows["period"] = self.rows.when.dt.floor("D").rank(method="dense").astype(int) - 1
        self.period_count = self.rows.period.max()

    def list_window_periods(self, period, window, last=None):
        """Return the periods in the `window` of a row of `period`."""
        if window == "all":
            return list(range(self.period_count + 1))
        if window == "other_periods":
            return [other for other in range(self.period_count) if other != period]
        length = 1 if window == "previous_period" else last or self.period_count
        return list(range(period))[-length:]

    def assert_matches(self, reference, window, last=None):
        """Assert that `column` equals `reference(row, the window's rows, those of them with the row's user)`."""
        rows = list(self.rows.itertuples())
        rows_by_window = []
        for period in range(self.period_count + 1):
            periods = self.list_window_periods(period, window, last)
            rows_by_window.append([row for row in rows if row.period in periods])
        expected = []
        for row in rows:
            window_rows = rows_by_window[row.period]
            expected.append(reference(row, window_rows, [other for other in window_rows if other.user == row.user]))
        np.testing.assert_allclose(concatenate_column(self.column), expected, rtol=1e-6, atol=1e-9)
