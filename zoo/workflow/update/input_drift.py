"""Compares the new rows of an update with the parent's profile, as scoring would."""

import numpy as np

from zoo.scoring.drift_statistics import describe_column_drift, describe_score_drift
from zoo.scoring.magnitude import MagnitudeCheck
from zoo.workflow.update.model_update import ModelUpdate
from zoo.workflow.update.profile_update import count_profile_bins


def describe_input_drift(update: ModelUpdate) -> list[str]:
    """Return the parent's drift warnings for the rows of `update`. Call it before `update.train_model`."""
    model = update.parent.model
    profile = model.open_profile(model.sources[0])
    weights = update.read_corrected_weights()
    pairs = zip(update.iter_parent_outputs(), weights, strict=True)
    score_sum = sum(np.sum(outputs[model.output] * partition_weights) for outputs, partition_weights in pairs)
    mean_score = float(score_sum / sum(map(np.sum, weights)))
    return [
        *describe_column_drift(profile.columns, count_profile_bins(profile, update.columns)),
        *MagnitudeCheck([profile]).describe_stored_columns(update.columns.columns),
        *describe_score_drift(mean_score, update.columns.new_rows.row_count, model.run_summary.mean),
    ]
