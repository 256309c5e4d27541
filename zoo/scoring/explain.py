"""A feature's contribution to a row: the row's log odds, minus their mean with that feature at its typical values.

It uses only predictions, so it applies to any model and any ensemble. Other user-visible features keep their values.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.metrics import logit
from zoo.scoring.batch import ScoredBatch
from zoo.scoring.reasons import describe_features, format_feature_values
from zoo.scoring.row_source import RowSource
from zoo.scoring.scorer import Scorer
from zoo_featurestore.columns.column import Values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.features.base import Lookup, Part
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.graph.resolver import is_internal_name


def _fill_column(template: Values, value: float | None) -> Values:
    """Return a column like `template` with `value` in every row. None is a missing number, or an empty list."""
    if isinstance(template, Ragged):
        return Ragged.from_lengths(np.zeros(len(template), np.int64), np.empty(0, np.int32))
    return np.full(len(template), np.nan if value is None else value, template.dtype)


class _FeaturePerturber:
    """Replaces one feature in the columns of `source`, and reevaluates its models and their internal inputs."""

    def __init__(self, source: RowSource) -> None:
        pipeline = source.pipeline
        self.typical_values = source.typical_values
        self._evaluator = pipeline.evaluator
        output_steps = set(source.outputs.values())
        required_steps = set(output_steps)
        for step in reversed(pipeline.steps):
            if step.name in required_steps:
                producers = filter(None, step.input_producers.values())
                required_steps.update(filter(is_internal_name, producers))
        self._steps: list[tuple[Step, Lookup]] = []
        self._replayed_outputs: list[tuple[Step, Lookup]] = []
        for step in pipeline.steps:
            is_replayed_output = step.name in output_steps and step.feature.requires_history
            lookup = step.open_lookup() if is_replayed_output else pipeline.lookups.get(step.name)
            if lookup and step.name in required_steps:
                self._steps.append((step, lookup))
            if lookup and is_replayed_output:
                self._replayed_outputs.append((step, lookup))

    def compute_baseline(self, part: Part) -> Part:
        """Return `part` with the output of each `sort_by` model taken from its final weights, which are explained."""
        values = dict(part.values)
        for step, lookup in self._replayed_outputs:
            values |= self._evaluator.evaluate_batch(step.name, lookup, part, {})
        return Part(values, part.get_dictionary)

    def replace_feature(self, part: Part, feature: str, value: float | None) -> Part:
        """Return `part` with `value` in every row of `feature`, and with the outputs that follow from it."""
        if feature not in self.typical_values:
            return part
        part = Part(part.values | {feature: _fill_column(part[feature], value)}, part.get_dictionary)
        changed_columns = {feature}
        for step, lookup in self._steps:
            if not changed_columns.isdisjoint(step.input_producers):
                outputs = self._evaluator.evaluate_batch(step.name, lookup, part, {})
                part.values |= outputs
                changed_columns.update(outputs)
        return part


class Explainer:
    """Computes the contribution of each of `features` to the predictions of `scorer`."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._perturbers = [_FeaturePerturber(source) for source in scorer.sources]
        self.features = list(dict.fromkeys(name for perturber in self._perturbers for name in perturber.typical_values))
        self._descriptions: dict[str, str] = {}
        for source in scorer.sources:
            self._descriptions |= describe_features(source.pipeline)

    def compute_contributions(self, scored: ScoredBatch) -> Iterator[np.ndarray]:
        """Yield, for each of `features`, its contribution in log odds to each row of `scored`."""
        perturbers = self._perturbers
        parts = [
            perturber.compute_baseline(part) for perturber, part in zip(perturbers, scored.column_batches, strict=True)
        ]
        baseline = logit(self._scorer.combine_outputs(parts))
        for feature in self.features:
            values_by_source = [perturber.typical_values.get(feature) or [None] for perturber in perturbers]
            sample_count = max(map(len, values_by_source))
            samples = Counter(
                tuple(values[index % len(values)] for values in values_by_source) for index in range(sample_count)
            )
            total = np.zeros(len(baseline))
            for sample, count in samples.items():
                perturbed = [
                    perturber.replace_feature(part, feature, value)
                    for perturber, part, value in zip(perturbers, parts, sample, strict=True)
                ]
                total += count * (baseline - logit(self._scorer.combine_outputs(perturbed)))
            yield total / sample_count

    def get_top_contributions(self, scored: ScoredBatch, top: int) -> dict[str, pa.Array | np.ndarray]:
        """Return `feature_1`, `contribution_1`, `feature_2`... for the `top` largest contributions in `scored`.

        They are followed by `reason_1`, `reason_2`...: each feature's description, and its value in the row.
        """
        matrix = np.column_stack([values.astype(np.float32) for values in self.compute_contributions(scored)])
        order = np.argsort(-np.abs(matrix), axis=1, kind="stable")[:, :top]
        names = pa.array(self.features)
        columns: dict[str, pa.Array | np.ndarray] = {}
        for rank, feature_indices in enumerate(order.T, 1):
            contributions = matrix[np.arange(len(matrix)), feature_indices].astype(np.float64)
            columns[f"feature_{rank}"] = names.take(feature_indices)
            columns[f"contribution_{rank}"] = contributions.round(4) + 0.0  # the addition turns -0.0 into 0.0
        for rank, feature_indices in enumerate(order.T, 1):
            columns[f"reason_{rank}"] = self._format_reasons(scored, feature_indices)
        return columns

    def _format_reasons(self, scored: ScoredBatch, feature_indices: np.ndarray) -> pa.Array:
        """Return "description: value" for each row of `scored`, for its feature in `feature_indices`."""
        reasons = []
        for index in np.unique(feature_indices).tolist():
            feature = self.features[index]
            sources = zip(self._scorer.sources, scored.column_batches, strict=True)
            source, part = next((source, part) for source, part in sources if feature in source.typical_values)
            values = format_feature_values(source.pipeline, part, feature, np.flatnonzero(feature_indices == index))
            reasons.append(pc.binary_join_element_wise(self._descriptions.get(feature, feature), values, ": "))
        return pa.concat_arrays(reasons).take(feature_indices.argsort(kind="stable").argsort())
