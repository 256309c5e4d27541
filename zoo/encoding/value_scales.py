"""Scales the large values of multi-valued columns, which would otherwise make a gradient step diverge."""

from dataclasses import replace

import numpy as np

from zoo.encoding.encoder import iter_training_values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.features.base import Rows

MAX_UNSCALED_VALUE = 16.0


def fit_value_scales(rows: Rows, name: str) -> np.ndarray:
    """Return a float32 factor for each code of the multi-valued column `name`, then one for unseen codes.

    A level whose training values exceed `MAX_UNSCALED_VALUE` in magnitude is divided by the largest of them. An unseen
    level gets the smallest factor. The result is empty if no level needs scaling.
    """
    largest = np.zeros(rows.columns[name].cardinality + 1, np.float32)
    for values in iter_training_values(rows, name):
        magnitudes = np.abs(values.values)
        is_large = magnitudes > MAX_UNSCALED_VALUE
        np.maximum.at(largest, values.levels[is_large], magnitudes[is_large])
    if not largest.any():
        return np.empty(0, np.float32)
    is_unseen = np.ones(len(largest), bool)
    for values in iter_training_values(rows, name):
        is_unseen[values.levels] = False
    largest[is_unseen] = largest.max()
    return 1 / np.maximum(largest, 1)


def scale_values(values: Ragged, scales: np.ndarray) -> Ragged:
    """Return `values` multiplied by the `scales` of their codes, as `fit_value_scales` gives them."""
    if not len(scales):
        return values
    return replace(values, values=values.values * scales.take(values.levels, mode="clip"))
