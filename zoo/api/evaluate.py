"""The `evaluate` command."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from zoo.api.arguments import PathLike
from zoo.api.comparison import LabelledRows
from zoo.api.model_lookup import ModelLocation, find_model
from zoo.api.promotion import PromotionGate
from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.config.overrides import Overrides
from zoo.evaluation.judgement import Judgement
from zoo.tracking import open_tracked_workspace
from zoo.workspace.output_checks import check_output_path
from zoo.workspace.session import open_workspace
from zoo_featurestore.graph.event_inputs import EventUpdate
from zoo_featurestore.runtime.jit import announce_compilation


def evaluate(
    run: PathLike | Run,
    data: Any,
    *,
    against: Any = None,
    gate: str | Sequence[str] = (),
    promote: str | None = None,
    by: str | Sequence[str] = (),
    group: str | None = None,
    events: Any = None,
    negative_rate: float | None = None,
    set: Overrides = (),
    output: PathLike | None = None,
    **options: Unpack[Options],
) -> Judgement:
    """Evaluate a run, an export or an MLflow URI on the labelled rows `data`, and write an HTML page to `output`.

    `against` is a baseline or a list of them: models, or other tools' predictions. `gate` lists conditions, like
    "better" or "auc>0.7"; the result says whether they `passed`. If so, the model is registered in MLflow under the
    "NAME@ALIAS" of `promote`. `by` names columns to measure for each value, and `group` the column of the group AUC.
    `negative_rate` is the fraction of negatives that `data` keeps. `set` replaces `data.label`, `data.positive`,
    `data.trials`, `data.weight`, `data.where`, `data.horizon` or `data.origin`. `events` is a newer event log for
    every model, as for `predict`.
    """
    with (
        (open_tracked_workspace if output else open_workspace)(options) as workspace,
        announce_compilation(workspace.log_message),
    ):
        promotion_gate = PromotionGate(workspace, against, gate, promote, by, group)
        model = find_model(workspace, run)
        page_path = None
        if output is not None:
            entries = [model, data, *EventUpdate(events).list_paths(), *promotion_gate.baselines]
            directories = [entry.directory for entry in entries if isinstance(entry, ModelLocation)]
            page_path = check_output_path(workspace, output, "page", inputs=entries, model_directories=directories)
        judgement = promotion_gate.evaluate_model(model, LabelledRows(data, negative_rate, set, events), page_path)
        return replace(judgement, promotion=promotion_gate.promote_model(model, judgement))
