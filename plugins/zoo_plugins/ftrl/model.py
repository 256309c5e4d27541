"""The `ftrl` model: its parameters, epochs and state."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from zoo.plugin import Fields, Input, Model, ModelParams, ParentFit, Partition, Range, State
from zoo_plugins.fields.arrays import as_read_only, concatenate_multi_valued
from zoo_plugins.fields.frequency import add_sample_counts, compute_frequencies
from zoo_plugins.state_checks import check_parameters
lazy from zoo_plugins.ftrl import kernels


class FtrlParams(ModelParams):
    """The recipe keys of `ftrl`."""

    alpha: float | None = Field(None, gt=0, le=100, description="Learning rate; default 0.31 / √fields.")
    beta: float = Field(0.5, ge=0, description="Damping of a level's first updates.")
    l1: float = Field(0.01, ge=0, description="L1 penalty; levels with a small summed gradient keep a weight of 0.")
    l2: float = Field(1.0, ge=0, description="L2 penalty.")
    epochs: int = Field(1, ge=1, description="Maximum passes over the rows.")
    min_count: int = Field(3, ge=1, description="Levels with fewer training rows share the rare level.")

    @property
    def steps(self) -> int:
        """One step per epoch."""
        return self.epochs


class Ftrl(Model[Fields]):
    """FTRL-Proximal logistic regression over one-hot fields."""

    Params: ClassVar[type[FtrlParams]] = FtrlParams
    input = "fields"
    search: ClassVar[Mapping[str, Any]] = {
        "alpha": Range(0.01, 0.5, log=True),
        "beta": Range(0.1, 5.0, log=True),
        "l1": Range(0.001, 5.0, log=True),
        "l2": Range(0.1, 50.0, log=True),
        "min_count": Range(1, 20, log=True),
    }
    step_setting = "alpha"
    supports_update = True

    def memory(self, rows: int) -> int:
        """Return the bytes of the per-level arrays and, with `sort_by`, of the predictions for `rows` rows."""
        bytes_per_level = 20 if self.layout.multi else 16
        prediction_bytes = 16 * rows if self._is_sorted else 0
        return bytes_per_level * self.layout.levels + prediction_bytes + (1 << 20)

    @property
    def _is_sorted(self) -> bool:
        return bool(getattr(self.params, "sort_by", ()))

    def fit(self, data: Input[Fields], steps: range) -> Iterator[np.ndarray | None]:
        """Run one epoch over `data` per step. With `sort_by`, yield the probabilities of the rows of weight 0."""
        params = self.params
        if steps.start == 0:
            self.bias = math.log(data.base_rate / (1 - data.base_rate))
            self.accumulators = np.zeros((self.layout.levels + 1, 2), np.float32)
            self.weights = np.zeros(self.layout.levels, np.float32)
            self.counts = np.zeros(self.layout.levels, np.float32)
        # Every field's update changes the same score, so more fields need a lower rate.
        alpha = params.alpha or 0.31 / math.sqrt(len(self.layout.names))
        coefficients = kernels.Coefficients.from_hyperparameters(alpha, params.beta, params.l1, params.l2)
        level_positions = np.zeros(self.layout.levels if self.layout.multi else 0, np.int32)
        for epoch in steps:
            predictions = []
            for partition in data:
                predictions.append(self._train_partition(partition, coefficients, level_positions))
                if epoch == 0:
                    add_sample_counts(self.counts, partition, data.rows)
            kernels.compute_weights(self.accumulators, coefficients, self.weights)
            yield np.concatenate(predictions) if self._is_sorted else None

    def get_optimizer_state(self) -> State:
        """Return z and √n of each level."""
        return {"sums": self.accumulators}

    def update(self, data: Input[Fields], parent: ParentFit) -> None:
        """Run the epochs of `parent` over `data`, from its z and √n. A new level starts at 0."""
        sums = check_parameters(parent.optimizer_state, "sums", (parent.model.layout.levels + 1, 2))
        self.bias = parent.model.bias
        self.accumulators = sums[np.append(parent.level_sources, -1)]
        self.accumulators[:-1][parent.is_new_level] = 0
        self.accumulators *= np.float32(math.sqrt(parent.decay))  # scaling z with √n approximately preserves w
        self.weights = np.zeros(self.layout.levels, np.float32)
        self.counts = np.where(parent.is_new_level, 0, parent.model.counts[parent.level_sources])
        for _ in self.fit(data, range(1, 1 + parent.step_count)):
            pass

    def _train_partition(
        self, partition: Partition[Fields], coefficients: kernels.Coefficients, level_positions: np.ndarray
    ) -> np.ndarray:
        """Train on `partition`, and return the probabilities of its prediction rows."""
        multi = concatenate_multi_valued(partition.x)
        single_count = partition.x.levels.shape[1]
        max_entry_count = single_count + int(np.diff(multi.starts).sum(axis=0).max(initial=0))
        probabilities = np.empty(len(partition))
        kernels.train_rows(
            self.accumulators,
            self.bias,
            coefficients,
            as_read_only(partition.x.levels),
            multi,
            as_read_only(partition.label),
            as_read_only(partition.weight),
            kernels.RowBuffer.allocate(single_count, max_entry_count, self.layout.levels, level_positions),
            probabilities,
        )
        return probabilities[partition.weight == 0] if self._is_sorted else np.empty(0)

    def predict(self, x: Fields) -> np.ndarray:
        """Return the probability of each row of `x`, from the weights at the end of the last epoch."""
        probabilities = np.empty(len(x))
        multi = concatenate_multi_valued(x)
        kernels.predict_rows(self.weights, self.bias, as_read_only(x.levels), multi, probabilities)
        return probabilities

    def state(self) -> State:
        """Return the bias, the weights, the sampled level counts and, for resuming, z and √n."""
        return {
            "bias": np.array([self.bias]),
            "weights": self.weights,
            "counts": self.counts,
            "_sums": self.accumulators,
        }

    def restore(self, state: State) -> None:
        """Validate and adopt the arrays of `state`."""
        level_count = self.layout.levels
        self.bias = float(check_parameters(state, "bias", (1,), np.float64)[0])
        self.weights = check_parameters(state, "weights", (level_count,))
        self.counts = check_parameters(state, "counts", (level_count,))
        self.accumulators = np.empty((0, 2), np.float32)
        if "_sums" in state:
            self.accumulators = check_parameters(state, "_sums", (level_count + 1, 2))

    def importance(self) -> Mapping[str, float]:
        """Return the standard deviation, over rows, of each field's term in the score."""
        deviations = {}
        for name, field in zip(self.layout.names, compute_frequencies(self.counts, self.layout), strict=True):
            weights = self.weights[field.levels]
            mean = (field.frequencies * weights).sum()
            deviations[name] = math.sqrt((field.frequencies * (weights - mean) ** 2).sum())
        return deviations
