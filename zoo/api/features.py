"""The `features` command."""

from typing import Any, Unpack

import pyarrow as pa

from zoo.api.arguments import PathLike, merge_table_overrides
from zoo.api.projects import create_project, open_training_workspace
from zoo.config.options import Options
from zoo.config.overrides import Overrides
from zoo.config.recipe import Recipe
from zoo.workflow import feature_summary, graph
from zoo.workflow.publish import write_column_manifest


def features(
    recipe: Any,
    data: PathLike | None = None,
    *,
    set: Overrides = (),
    train: Any = None,
    test: Any = None,
    **options: Unpack[Options],
) -> pa.Table:
    """Materialize every column of `recipe`. Return each one's cardinality and its target encoding's validation loss.

    `data`, `set`, `train` and `test` are as in `run`.
    """
    with open_training_workspace(options) as workspace:
        project = create_project(Recipe.load(recipe, data, merge_table_overrides(set, train, test)), workspace)
        graph.read_data(project)
        summary = feature_summary.summarize_features(project)
        write_column_manifest(project)
        return summary
