"""The parameters of a tree model, and the histogram sizes that follow from them."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field

from zoo.plugin import Layout, ModelParams
from zoo_plugins.trees.records import LANES

TREES_PER_STEP = 10
MAX_RETAINED_BYTES = 1 << 29  # for retaining every leaf's histogram
MAX_ROUND_BYTES = 1 << 24  # for one reader's histograms in a round, unless that allows fewer than eight splits
MAX_READER_COUNT = 8  # threads with separate histograms; further threads divide a partition's features


class TreeParams(ModelParams):
    """The recipe keys shared by `gbrt` and `rf`."""

    bins: int = Field(255, ge=2, le=255, description="Maximum equal-frequency bins per numeric feature.")
    max_levels: int | None = Field(None, ge=1, description="Maximum levels per multi-valued column; default by size.")
    smoothing: float = Field(10.0, ge=0, le=1e9, description="Prior rows in the target encoding of a category.")
    trees: int = Field(200, ge=1, le=100_000, description="Maximum trees; a step is ten.")
    leaves: int | None = Field(None, ge=2, le=32_768, description="Maximum leaves per tree; default by data size.")
    depth: int = Field(64, ge=1, le=64, description="Maximum splits from the root to a leaf.")
    min_leaf: int | None = Field(None, ge=1, le=10**9, description="Minimum rows per leaf; default by data size.")
    l2: float = Field(3.0, ge=0, le=1e9, description="Hessian added to each leaf to shrink its value.")
    inherit: float = Field(1.0, ge=0, le=1, description="Shrink toward this fraction of the parent's value.")
    cuts: int | None = Field(None, ge=1, le=255, description="Maximum thresholds per feature; default by data size.")
    cut_penalty: float | None = Field(None, ge=0, le=1e9, description="Extra gain that an unsampled cut needs.")
    row_sample: float = Field(1.0, gt=0, le=1, description="Fraction of the rows sampled for each tree.")
    thinning: float = Field(2.0, ge=0, le=100, description="Subsample rows with a gradient below this times the mean.")
    column_sample: float | None = Field(None, gt=0, le=1, description="Fraction of the features sampled per node.")

    @property
    def steps(self) -> int:
        """One step per `TREES_PER_STEP` trees."""
        return -(-self.trees // TREES_PER_STEP)

    def get_max_levels(self) -> int | None:
        """Return `max_levels`, the limit on the levels of a multi-valued column."""
        return self.max_levels

    @abstractmethod
    def compute_defaults(self, fisher_information: float, feature_count: int) -> dict[str, float]:
        """Return the defaults of the optional keys. `leaves` must not decrease as `fisher_information` increases."""

    def resolve_tree_defaults(self, row_count: int, base_rate: float, feature_count: int) -> Self:
        """Return a copy with every unset key derived from the data's size, measured by its Fisher information."""
        defaults = self.compute_defaults(row_count * base_rate * (1 - base_rate), max(1, feature_count))
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) is None})


@dataclass(frozen=True)
class HistogramPlan:
    """How histograms are computed. It affects the speed and, for very large histograms, the splits per round."""

    max_leaves: int
    features_per_node: int
    # True: sum all features for the smaller child and subtract from the parent. False: sampled features for both.
    uses_subtraction: bool
    group_count: int
    bin_count: int
    max_splits_per_round: int

    @classmethod
    def from_params(cls, params: Any, layout: Layout, row_count: int, varying_count: int) -> Self:
        """Return the plan for resolved `params`. Fewer non-constant features, `varying_count`, never add memory."""
        max_leaves = min(params.leaves, 2**params.depth, row_count)
        bin_count = max(layout.sizes, default=1)
        histogram_bytes = len(layout.sizes) * bin_count * 8
        uses_subtraction = params.column_sample > 0.25 and max_leaves * histogram_bytes <= MAX_RETAINED_BYTES
        bytes_per_split = histogram_bytes if uses_subtraction else 2 * histogram_bytes * params.column_sample
        max_splits = min(max(8, int(MAX_ROUND_BYTES // max(1, bytes_per_split))), max_leaves // 3 + 1)
        features_per_node = min(varying_count, max(1, round(params.column_sample * varying_count)))
        summed_feature_count = varying_count if uses_subtraction else features_per_node
        group_count = -(-summed_feature_count // LANES)
        return cls(max_leaves, features_per_node, uses_subtraction, group_count, bin_count, max_splits)

    @property
    def max_histograms_per_round(self) -> int:
        """The maximum number of nodes whose rows are summed in one round."""
        return self.max_splits_per_round * (1 if self.uses_subtraction else 2)

    @property
    def slot_count(self) -> int:
        """The number of cumulative histograms: one per leaf with subtraction, and otherwise one per thread."""
        return self.max_leaves if self.uses_subtraction else MAX_READER_COUNT

    def estimate_bytes(self, partition_count: int) -> int:
        """Return the bytes of the histograms, node features and spans of `partition_count` partitions, at most."""
        histogram_count = self.slot_count + min(MAX_READER_COUNT, partition_count) * self.max_histograms_per_round
        bytes_per_lane = 8 * (self.bin_count * histogram_count + self.max_leaves)
        span_bytes = partition_count * self.max_leaves * 16
        return self.group_count * LANES * bytes_per_lane + span_bytes
