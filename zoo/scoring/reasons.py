"""Readable descriptions of a model's features, and of their values in a batch: "days since last order: 74"."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.features.base import Part, name_outputs
from zoo_featurestore.features.events.timeline import EventFeature, Timeline
from zoo_featurestore.graph.pipeline import Pipeline

MISSING_VALUE = "none"
UNSEEN_VALUE = "(not seen in training)"


def describe_features(pipeline: Pipeline) -> dict[str, str]:
    """Return the meaning of each column of `pipeline` that has more of one than its name."""
    steps = [
        (step, step.feature)
        for step in pipeline.steps
        if isinstance(step.feature, EventFeature) and not isinstance(step.feature, Timeline)
    ]
    has_several_keys = len({feature.by for _, feature in steps}) > 1
    descriptions = {}
    for step, feature in steps:
        scope = f", for this {' and '.join(key.row_column for key in feature.keys)}" if has_several_keys else ""
        for name, description in name_outputs(
            step.name, feature.describe_columns(step.state, step.dependency_states)
        ).items():
            descriptions[name] = description + scope
    return descriptions


def format_feature_values(pipeline: Pipeline, part: Part, feature: str, rows: np.ndarray) -> pa.Array:
    """Return the value of `feature` in each of `rows` of `part`, a result of `pipeline`, as text."""
    values = part[feature]
    if isinstance(values, Ragged):
        return pc.binary_join_element_wise(pa.array(np.diff(values.starts)[rows]).cast(pa.string()), "values", " ")
    values = values[rows]
    if pipeline.column_types[feature] == "number":
        return _format_numbers(values)
    if pipeline.column_types[feature] == "time":
        return pa.array(values, pa.timestamp("s")).cast(pa.string())
    dictionary = part.get_dictionary(feature) or pipeline.dictionaries.get(feature)
    if dictionary is None:
        return pa.array(values).cast(pa.string())
    if dictionary.width:  # a feature cross, whose codes stand for tuples of other codes
        return pa.repeat("this combination", len(rows))
    is_seen = values < len(dictionary)
    texts = dictionary.get_texts(np.where(is_seen, values, 0)).cast(pa.string())
    return pc.if_else(is_seen, pc.if_else(pc.equal(texts, ""), MISSING_VALUE, texts), UNSEEN_VALUE)


def _format_numbers(values: np.ndarray) -> pa.Array:
    """Return `values` with two decimals, or with three significant digits below 1."""
    distinct, inverse = np.unique(values, return_inverse=True)
    texts = [
        MISSING_VALUE
        if np.isnan(value)
        else f"{value:.3g}"
        if abs(value) < 1
        else f"{value:.2f}".rstrip("0").rstrip(".")
        for value in distinct.tolist()
    ]
    return pa.array(texts, pa.string()).take(inverse)
