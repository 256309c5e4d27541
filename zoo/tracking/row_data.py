"""Which artifacts hold row-level data, and therefore reach a server only with `--upload-rows`."""

from zoo.artifacts.stored_model import StoredModel

HELD_OUT_ARTIFACT = "held_out"  # the directory of a run's `rows` and `scores` among its MLflow artifacts
HELD_OUT_FILE_NAMES = ("rows", "scores")
_ROW_LEVEL_KINDS = {"event timeline", "side table"}


def contains_rows(model: StoredModel) -> bool:
    """Return True if `model` contains training rows, an event log or a side table."""
    steps = (step for source in model.sources for step in source.pipeline.steps.values())
    return model.requires_history or any(step.kind in _ROW_LEVEL_KINDS for step in steps)
