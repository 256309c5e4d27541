"""Writes the `[labels]` of `init --label-from`, and labels the rows that `init` profiles."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zoo.autoconfig.event_log_profile import profile_event_log
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.config.labels import parse_data_and_labels
from zoo.config.schema import RecipeTables
from zoo.workflow.label_resolution import open_joined_labels
from zoo.workspace.session import Workspace
from zoo_featurestore.labels.schema import JoinedLabelSpec
from zoo_featurestore.settings import normalize_name


@contextmanager
def join_labels(builder: RecipeBuilder, workspace: Workspace) -> Iterator[None]:
    """Write the time formats of both tables of `builder`. Within the context, `data.train` has the label column."""
    id_columns = [normalize_name(name) for name in builder.get_value("data", "id")]
    builder.set_value("labels", "time", "zone", value=builder.get_value("data", "time", "zone"))
    profile_event_log(builder, id_columns, ("labels",))
    profile_event_log(builder, id_columns, ("data",), "train")
    data, spec = parse_data_and_labels(RecipeTables.parse(builder.tables, "recipe"))
    assert isinstance(spec, JoinedLabelSpec)
    labels = open_joined_labels(spec, data, Path(), workspace)
    for note in labels.list_notes():
        builder.add_note("labels", text=note)
    builder.tables["data"] |= {"train": labels, "label": data.label}
    yield
    builder.tables["data"]["train"] = data.train
