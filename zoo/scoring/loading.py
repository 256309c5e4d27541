"""Creates a `Scorer` from a model directory."""

from pathlib import Path

from zoo.artifacts.run import Run
from zoo.config.options import create_runtime
from zoo.scoring.overlap import TrainingSample, read_training_sample
from zoo.scoring.scorer import Scorer
from zoo_featurestore.runtime.context import Runtime


def open_scorer(directory: Path, run: Run | None, runtime: Runtime) -> Scorer:
    """Load the model in `directory` within `runtime`, with the training sample of `run` or else of the export."""
    sample = read_training_sample(run) if run else TrainingSample.from_export(directory)
    return Scorer(directory, runtime, sample)


def load_scorer(directory: Path) -> Scorer:
    """Load the model in `directory` with the default thread and memory limits. No workspace is needed."""
    return open_scorer(directory.absolute(), None, create_runtime({}))
