"""The `ffm` model: its parameters, epochs and state."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from zoo.plugin import Fields, Input, Model, ParentFit, Partition, Range, SortedParams, State
from zoo_plugins.ffm.importance import compute_importance
from zoo_plugins.ffm.layout import WorkPlan, compute_factor_shape, initialize_group
from zoo_plugins.fields.arrays import MultiValuedFields, as_read_only, concatenate_multi_valued
from zoo_plugins.fields.frequency import add_sample_counts, compute_frequencies
from zoo_plugins.state_checks import check_parameters
lazy from zoo.kernels import aligned, run_parallel
lazy from zoo_plugins.ffm import kernels
lazy from zoo_plugins.ffm.online import bind_probabilities

MIN_BLOCKS_PER_EPOCH = 128  # fewer, larger updates converge more slowly than per-row updates, or overshoot
PREDICTION_BLOCK_SIZE = 2048
MAX_LINES_PER_CALL = 100_000_000  # bounds the duration of a kernel call, which Ctrl-C cannot interrupt
MIN_LINES_PER_WORKER = 4000  # per block; below this, synchronisation costs more than another thread saves


class FfmParams(SortedParams):
    """The recipe keys of `ffm`."""

    k: int = Field(4, ge=1, le=1024, description="Latent factors per level and field.")
    learning_rate: float | None = Field(None, gt=0, le=100, description="AdaGrad learning rate; default by data size.")
    l2: float | None = Field(None, ge=0, le=10, description="L2 penalty on the factors that a row uses.")
    linear: bool = Field(True, description="Add a first-order weight for each level.")
    epochs: int = Field(30, ge=1, description="Maximum passes over the rows.")
    block: int = Field(2048, ge=1, le=8192, description="Maximum mini-batch size in rows; 1 with `sort_by`.")
    min_count: int | None = Field(None, ge=1, description="Levels with fewer training rows share the rare level.")
    bins: int | None = Field(None, ge=2, le=255, description="Maximum equal-frequency bins per numeric feature.")

    @property
    def steps(self) -> int:
        """One step per epoch."""
        return self.epochs


def _normalize_multi_valued(x: Fields) -> MultiValuedFields:
    """Return the multi-valued fields of `x`, with the values of each row and field scaled to an L1 norm of 1."""
    multi = concatenate_multi_valued(x)
    if not x.multi:
        return multi
    lengths = np.diff(multi.starts).ravel()
    segment_by_entry = np.repeat(np.arange(len(lengths)), lengths)
    norms = np.bincount(segment_by_entry, np.abs(multi.values))[segment_by_entry]
    return multi._replace(values=(multi.values / np.where(norms > 0, norms, 1)).astype(np.float32))


class Ffm(Model[Fields]):
    """Field-aware factorisation machine, trained by AdaGrad."""

    Params = FfmParams
    input = "fields"
    search: ClassVar[Mapping[str, Any]] = {
        "k": (4, 8, 16),
        "learning_rate": Range(0.02, 1.0, log=True),
        "l2": Range(1e-6, 1e-2, log=True),
        "min_count": Range(2, 100, log=True),
    }
    step_setting = "learning_rate"
    supports_update = True

    @cached_property
    def _plan(self) -> WorkPlan:
        return WorkPlan.from_layout(self.layout, self.params.k, self.params.linear)

    @property
    def _lines_per_row(self) -> int:
        return len(self.layout.names) * self.factors.shape[0] * self.factors.shape[1]

    def memory(self, rows: int) -> int:
        """Return the bytes of the factors, their optimiser state, one block and, with `sort_by`, `rows` predictions."""
        shape = compute_factor_shape(self.layout, self.params.k)
        model_bytes = 8 * math.prod(shape) + 8 * self.layout.levels
        block_bytes = (48 * shape[0] + 2048) * self.params.block  # slots, chunk scores and two threads' line buffers
        prediction_bytes = 16 * rows if self.params.sort_by else 0
        return model_bytes + block_bytes + prediction_bytes

    def fit(self, data: Input[Fields], steps: range) -> Iterator[np.ndarray | None]:
        """Run one epoch over `data` per step. With `sort_by`, yield the probabilities of the rows of weight 0."""
        if steps.start == 0:
            self._initialize_state(data)
        optimizer = self._create_optimizer(data)
        self._hyperparameters = np.array([optimizer.learning_rate, optimizer.l2])
        block_size = min(self.params.block, math.ceil(data.rows / MIN_BLOCKS_PER_EPOCH))
        if self.params.sort_by:
            # A prediction must reflect every earlier training row, wherever the partition boundaries are.
            block_size = 1
        for epoch in steps:
            predictions = []
            for partition in data:
                predictions.append(self._train_partition(partition, optimizer, block_size, data.threads))
                if epoch == 0:
                    add_sample_counts(self.counts, partition, data.rows)
            yield np.concatenate(predictions) if self.params.sort_by else None

    def get_optimizer_state(self) -> State:
        """Return AdaGrad's τ, and the learning rate and the L2 penalty in effect."""
        return {"squares": self.squared_gradients, "hyperparameters": self._hyperparameters}

    def update(self, data: Input[Fields], parent: ParentFit) -> None:
        """Run the epochs of `parent` over `data`, from its factors and τ. A new level starts as its rare level."""
        state = parent.optimizer_state
        squares = check_parameters(state, "squares", parent.model.factors.shape)
        self._hyperparameters = check_parameters(state, "hyperparameters", (2,), np.float64)
        shape = compute_factor_shape(self.layout, self.params.k)
        sources = parent.level_sources
        self.bias = parent.model.bias
        self.factors = parent.model.factors.take(sources, 2, aligned(shape, np.float32), "clip")
        self.squared_gradients = squares.take(sources, 2, aligned(shape, np.float32), "clip")
        self.squared_gradients[:, :, parent.is_new_level] = 1
        if parent.decay < 1:  # τ = 1 + Σ g²
            self.squared_gradients *= np.float32(parent.decay)
            self.squared_gradients += np.float32(1 - parent.decay)
        self.counts = np.where(parent.is_new_level, 0, parent.model.counts[sources])
        optimizer = kernels.AdaGrad(self.squared_gradients, *self._hyperparameters.tolist())
        # The block size of a fit on all rows: smaller blocks take more steps, and overweight the new rows.
        block_size = min(self.params.block, math.ceil((parent.row_count + data.rows) / MIN_BLOCKS_PER_EPOCH))
        for _ in range(parent.step_count):
            for partition in data:
                self._train_partition(partition, optimizer, block_size, data.threads)

    def _initialize_state(self, data: Input[Fields]) -> None:
        shape = compute_factor_shape(self.layout, self.params.k)
        worker_count = data.threads
        self.bias = math.log(data.base_rate / (1 - data.base_rate))
        self.factors = aligned(shape, np.float32)
        self.squared_gradients = aligned(shape, np.float32)
        self.counts = np.zeros(self.layout.levels, np.float32)

        def initialize_groups(worker: int) -> None:
            for group in range(worker, shape[0], worker_count):
                initialize_group(self.factors, group, self.layout, self.params.k, self.seed)
                self.squared_gradients[group] = 1

        run_parallel(worker_count, initialize_groups)

    def _create_optimizer(self, data: Input[Fields]) -> kernels.AdaGrad:
        """Return the optimiser, with an unset `learning_rate` or `l2` derived from the size and base rate of `data`."""
        # A rate of 0.2 overfits a small data set within an epoch, unless rare positives keep the gradients small.
        label_variance = data.base_rate * (1 - data.base_rate)
        default_learning_rate = min(0.2, 0.016 * (data.weight / label_variance) ** (1 / 6))
        fisher_information = data.weight * data.base_rate * (1 - data.base_rate)
        default_l2 = min(1e-3, max(2e-5, 1 / fisher_information))
        l2 = default_l2 if self.params.l2 is None else self.params.l2
        return kernels.AdaGrad(self.squared_gradients, self.params.learning_rate or default_learning_rate, l2)

    def _train_partition(
        self, partition: Partition[Fields], optimizer: kernels.AdaGrad, block_size: int, thread_count: int
    ) -> np.ndarray:
        """Train on `partition`, and return the probabilities of its prediction rows."""
        multi = _normalize_multi_valued(partition.x)
        lines_per_block = self._lines_per_row * block_size
        chunk_count = len(self._plan.chunk_starts) - 1
        worker_count = max(1, min(thread_count, chunk_count, lines_per_block // MIN_LINES_PER_WORKER))
        slots = kernels.Slots.allocate(self.factors, multi, block_size)
        scores = kernels.ScoreBuffers.allocate(self._plan, block_size, len(partition))
        line_buffers = [slots.allocate_lines() for _ in range(worker_count)]
        train_rows = partial(
            kernels.train_rows,
            self.factors,
            self.bias,
            self._plan,
            optimizer,
            as_read_only(partition.x.levels),
            multi,
            as_read_only(partition.label),
            as_read_only(partition.weight),
            slots,
            scores,
        )

        def train_range(start: int, stop: int) -> None:
            max_task_count = len(self.factors) + chunk_count + block_size
            scheduler = kernels.Scheduler.allocate(worker_count, max_task_count)
            run_parallel(worker_count, lambda worker: train_rows(start, stop, scheduler, worker, line_buffers[worker]))

        rows_per_call = block_size * max(1, MAX_LINES_PER_CALL // lines_per_block)
        for start in range(0, len(partition), rows_per_call):
            train_range(start, min(start + rows_per_call, len(partition)))
        return scores.probabilities[partition.weight == 0] if self.params.sort_by else np.empty(0)

    def predict(self, x: Fields) -> np.ndarray:
        """Return the probability of each row of `x`."""
        rows_per_call = max(1, 2 * MAX_LINES_PER_CALL // self._lines_per_row)
        if len(x) > rows_per_call:
            starts = range(0, len(x), rows_per_call)
            return np.concatenate([self.predict(x[start : start + rows_per_call]) for start in starts])
        multi = _normalize_multi_valued(x)
        block_size = min(len(x) + 1, PREDICTION_BLOCK_SIZE)
        slots = kernels.Slots.allocate(self.factors, multi, block_size)
        scores = kernels.ScoreBuffers.allocate(self._plan, block_size, len(x))
        levels = as_read_only(x.levels)
        kernels.predict_rows(self.factors, self.bias, self._plan, levels, multi, slots, scores, slots.allocate_lines())
        return scores.probabilities

    def bind_scores(self, x: Fields, out: np.ndarray) -> Callable[[], object]:
        """Return a function that writes the probabilities of `x` to `out`."""
        return bind_probabilities(self.factors, self.bias, self._plan, x, out)

    def state(self) -> State:
        """Return the bias, the factors, the sampled level counts and, for resuming, AdaGrad's τ."""
        return {
            "bias": np.array([self.bias]),
            "factors": self.factors,
            "counts": self.counts,
            "_squares": self.squared_gradients,
        }

    def restore(self, state: State) -> None:
        """Validate and adopt the arrays of `state`."""
        shape = compute_factor_shape(self.layout, self.params.k)
        self.bias = float(check_parameters(state, "bias", (1,), np.float64)[0])
        self.factors = check_parameters(state, "factors", shape)
        self.counts = check_parameters(state, "counts", (self.layout.levels,))
        self.squared_gradients = np.empty(0, np.float32)
        if "_squares" in state:
            self.squared_gradients = check_parameters(state, "_squares", shape)

    def importance(self) -> Mapping[str, float]:
        """Return the standard deviation of the score term of each field and of each field pair."""
        frequencies = compute_frequencies(self.counts, self.layout)
        return compute_importance(self.factors, self._plan, self.layout.names, frequencies)
