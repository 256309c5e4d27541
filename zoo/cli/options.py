"""The arguments and options that several commands share."""

import inspect
from typing import Annotated

from typer import Argument, Option

RecipeArgument = Annotated[str, Argument(description="A recipe file, or a built-in recipe's name.")]
RunArgument = Annotated[str, Argument(description="A run's id or its start, a model's name, or an MLflow URI.")]
ModelArgument = Annotated[str, Argument(description="A model of the recipe, or any plugin.")]
DataOption = Annotated[str | None, Option(metavar="DIR", description="The directory of the recipe's files.")]
OverridesOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", description="Override a key; may be repeated.")
]
OutputOption = Annotated[
    str | None, Option("-o", "--output", metavar="FILE", description="A CSV or Parquet file to write.")
]
AgainstOption = Annotated[
    list[str] | None,
    Option(metavar="MODEL", description="A baseline: a run, an export or an MLflow URI; may be repeated."),
]
GateOption = Annotated[
    list[str] | None,
    Option(metavar="TEST", description="Exit with 1 unless: better, not-worse, no-warnings, 'auc>0.7'."),
]
PromoteOption = Annotated[
    str | None, Option(metavar="NAME@ALIAS", description="If the gate passes, register the model and move the alias.")
]
ByOption = Annotated[
    list[str] | None, Option(metavar="COL", description="Measure loss and calibration for each value; repeatable.")
]
GroupOption = Annotated[str | None, Option(metavar="COL", description="For the group AUC. Default: data.group.")]


def _declare_shared_options(
    *,
    workspace: Annotated[
        str | None, Option(metavar="DIR", description="Default: ZOO_WORKSPACE, or zoo-workspace.")
    ] = None,
    threads: Annotated[int | None, Option(metavar="N", description="Default: every core.")] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", description="Like 4GB. Default: 60% of the machine's.")
    ] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", description="Work on this Dask cluster.")] = None,
    seed: Annotated[int, Option(metavar="N", description="For folds, samples and starting weights.")] = 0,
    experiment: Annotated[
        str | None, Option(metavar="NAME", description="In MLflow. Default: the recipe's name.")
    ] = None,
    tracking: Annotated[bool | None, Option(description="Log to MLflow. Default: ZOO_TRACKING, or on.")] = None,
    upload_rows: Annotated[bool, Option("--upload-rows", description="Send row-level data to MLflow too.")] = False,
    quiet: Annotated[bool, Option("--quiet", description="No progress and no messages.")] = False,
    json: Annotated[bool, Option("--json", description="Print the result as JSON.")] = False,
) -> None:
    """Declare the options of every command. Only the signature is used."""


SHARED_PARAMETERS = tuple(inspect.signature(_declare_shared_options).parameters.values())
