"""A clickzoo plugin with a model, an ensemble and a feature kind."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from zoo.plugin import Binned, Ensemble, Input, Model, ModelParams, Range, State, Sums, Window, Windowed, hook

TREES_PER_STEP = 10
REPEATABLE = {"deterministic": True, "force_col_wise": True, "num_threads": 1, "verbose": -1}


class LightGbmParams(ModelParams):
    bins: int = Field(254, ge=2, le=254)
    trees: int = Field(500, ge=1, description="Most trees; a step is ten of them.")
    num_leaves: int = Field(15, ge=2)
    learning_rate: float = Field(0.05, gt=0)

    @property
    def steps(self) -> int:
        return -(-self.trees // TREES_PER_STEP)


class LightGbm(Model[Binned]):
    """LightGBM's boosted trees."""

    Params = LightGbmParams
    input = "binned"
    search = {"num_leaves": Range(4, 128, log=True), "learning_rate": Range(0.01, 0.2, log=True)}
    step_setting = "learning_rate"

    def memory(self, rows: int) -> int:
        return rows * (6 * len(self.layout.names) + 64)  # our bytes, as floats, and binned again by LightGBM

    def fit(self, data: Input[Binned], steps: range) -> Iterator[None]:
        import lightgbm  # only now, so that listing the plugins stays quick

        x = np.concatenate([part.x.bins.T for part in data], dtype=np.float32)
        label, weight = np.concatenate([(part.label, part.weight) for part in data], axis=1)
        settings = self.params.model_dump(include={"num_leaves", "learning_rate"})
        settings |= {"objective": "binary", "seed": self.seed, **REPEATABLE}
        booster = lightgbm.Booster(settings, lightgbm.Dataset(x, label, weight=weight, params=settings))
        for step in range(steps.stop):  # a resumed fit grows its earlier trees again, for the same bits
            for _ in range(min(TREES_PER_STEP, self.params.trees - step * TREES_PER_STEP)):
                booster.update()
            if step in steps:
                self.booster = booster
                yield None

    def predict(self, x: Binned) -> np.ndarray:
        return self.booster.predict(x.bins.T.astype(np.float32), num_threads=1)

    def state(self) -> State:
        return {"trees": np.frombuffer(self.booster.model_to_string().encode(), np.uint8)}

    def restore(self, state: State) -> None:
        import lightgbm

        self.booster = lightgbm.Booster(model_str=state["trees"].tobytes().decode())

    def importance(self) -> dict[str, float]:
        return dict(zip(self.layout.names, self.booster.feature_importance("gain").tolist(), strict=True))


class RankAverage(Ensemble):
    """The members' mean rank among held-out rows, turned back into a probability."""

    def fit(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> State:
        from sklearn.isotonic import IsotonicRegression

        state = {"quantiles": np.quantile(held_out, np.linspace(0, 1, 1001), axis=0).T}
        curve = IsotonicRegression().fit(self._rank(state, held_out), label, weight)
        ranks = np.linspace(0.01, 0.99, 25)  # few points, so that the curve's steps become slopes
        rates = np.interp(ranks, curve.X_thresholds_, curve.y_thresholds_)
        return state | {"ranks": ranks, "rates": rates.clip(least := 1 / len(label), 1 - least)}

    def predict(self, state: State, predictions: np.ndarray) -> np.ndarray:
        return np.interp(self._rank(state, predictions), state["ranks"], state["rates"])

    def _rank(self, state: State, predictions: np.ndarray) -> np.ndarray:
        """Against the stored quantiles: a rank among the rows being scored would depend on those rows."""
        pairs = zip(state["quantiles"], predictions.T, strict=True)
        return np.mean([known.searchsorted(new) for known, new in pairs], axis=0) / 1001


class Surprise(Windowed):
    """How many standard deviations a key's positives lie from what its number of rows would suggest."""

    reads_labels = True

    def sql(self, window: Window) -> str:
        return "SELECT key, period, sum(label)::BIGINT, count(*) FROM rows GROUP BY ALL"

    def value(self, *sums: Sums) -> np.ndarray:
        (positives, rows), (all_positives, all_rows) = sums[0].own, sums[0].overall
        rate = all_positives / np.maximum(all_rows, 1)
        return (positives - rate * rows) / np.sqrt(rate * (1 - rate) * rows + 1)


@hook
def zoo_models() -> dict[str, type]:
    return {"lightgbm": LightGbm}


@hook
def zoo_ensembles() -> dict[str, type]:
    return {"rank_average": RankAverage}


@hook
def zoo_feature_kinds() -> dict[str, type]:
    return {"surprise": Surprise}
