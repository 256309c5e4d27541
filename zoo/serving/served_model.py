"""A model that a worker has loaded and warmed up."""

import shutil
import tempfile
import warnings
import weakref
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from zoo.artifacts.run import link_or_copy_file
from zoo.scoring.request import MAX_PLAN_ROWS
from zoo.scoring.scorer import Scorer
from zoo.serving.messages import ModelSnapshot
from zoo.warning_categories import InputWarning
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.context import Runtime

# A single row and a block of rows use different kernels of the plan, and the last count takes the batch path.
WARM_UP_ROW_COUNTS = (1, 64, MAX_PLAN_ROWS + 1)


class ServedModel:
    """The model of `snapshot`, loaded within `runtime`, with all of its kernels loaded."""

    def __init__(self, snapshot: ModelSnapshot, runtime: Runtime) -> None:
        # Hard links keep the files for requests in flight, after the supervisor has deleted the snapshot.
        directory = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        for path in snapshot.directory.iterdir():
            link_or_copy_file(path, directory / path.name)
        scorer = Scorer(directory, runtime)
        with warnings.catch_warnings(record=True, action="always", category=InputWarning) as event_warnings:
            self.scorer = scorer.with_events(list(snapshot.events)) if snapshot.events else scorer
        self.warnings = tuple(str(warning.message) for warning in event_warnings)
        self.input_schema = self.scorer.input_schema
        self.feature_times = self.scorer.get_feature_times()
        self.requires_history = scorer.stored_model.requires_history
        run_id = scorer.stored_model.run_summary.run_id
        self.identity = {"name": scorer.name, "run_id": run_id, "source": snapshot.source}
        self.encoded_identity = msgspec.Raw(msgspec.json.encode(self.identity))
        self._warm_up()

    def _warm_up(self) -> None:
        """Build the plan, and score placeholder rows to load the kernels of the steps that it does not compile."""
        self.scorer.warm_up()
        time = datetime.fromtimestamp(min(self.feature_times.values(), default=0), UTC)
        row = {name: time if column_type == "time" else None for name, column_type in self.input_schema.items()}
        for row_count in WARM_UP_ROW_COUNTS:
            with suppress(UserError):  # a valid model may refuse the placeholder row
                self.scorer.score_request([row] * row_count)
