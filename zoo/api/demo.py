"""The `demo` command."""

import tempfile
from pathlib import Path
from typing import Any, Literal, Unpack

from zoo.api.arguments import PathLike
from zoo.api.init import init
from zoo.api.result import Result
from zoo.api.train import run
from zoo.config.options import Options
from zoo.config.overrides import Overrides, parse_overrides
from zoo.workspace.session import open_workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import compute_file_digest
lazy from zoo.datasets import avazu, orders, tmall

DEFAULT_ROW_COUNTS = {"avazu": 50_000, "tmall": 500_000, "orders": 100_000}
MIN_ROW_COUNTS = {"avazu": 1_000, "tmall": 10_000, "orders": 5_000}
MAX_ROW_COUNTS = {"avazu": 10**9, "tmall": 10**9, "orders": 5 * 10**7}


def demo(
    contest: Literal["avazu", "tmall", "orders"] | str = "avazu",
    *,
    rows: int | None = None,
    save: PathLike | None = None,
    nested: bool = False,
    output: PathLike | None = None,
    set: Overrides = (),
    **options: Unpack[Options],
) -> Result:
    """Generate data in a contest's format, keep it in `save` if given, and run the paper's recipe on it.

    `rows` counts training rows for Avazu, and log rows for Tmall, whose format 2 is `nested`. For `orders` it counts a
    retailer's order lines, and the recipe is the one that `init` writes for churn.
    """
    if contest not in DEFAULT_ROW_COUNTS:
        raise UserError(f"There is no demo {contest!r}. Choose avazu, tmall or orders.")
    if nested and contest != "tmall":
        raise UserError("--nested is Tmall's second format. Use it with `zoo demo tmall`.")
    row_count = DEFAULT_ROW_COUNTS[contest] if rows is None else rows
    if not MIN_ROW_COUNTS[contest] <= row_count <= MAX_ROW_COUNTS[contest]:
        bounds = f"{MIN_ROW_COUNTS[contest]:,} and {MAX_ROW_COUNTS[contest]:,}"
        raise UserError(f"--rows must be between {bounds}, got {row_count:,}.")
    with open_workspace(options) as workspace:
        directory = Path(save or tempfile.mkdtemp(dir=workspace.temporary_directory)).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        if contest == "orders":
            workspace.log_message(f"Generating about {row_count:,} order lines.")
        else:
            workspace.log_message(f"Generating {row_count:,} rows in the format of the {contest.title()} contest.")
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_name:
            if contest == "avazu":
                avazu.generate_dataset(Path(staging_name), row_count, workspace.seed)
            elif contest == "orders":
                orders.generate_dataset(Path(staging_name), row_count, workspace.seed)
            else:
                tmall.generate_dataset(Path(staging_name), row_count, workspace.seed, nested)
            _move_generated_files(Path(staging_name), directory)
        if contest == "orders":
            return run(_create_churn_recipe(directory, options), output=output, set=set, **options)
        speed_overrides = {"models.fm.k": 4} if contest == "avazu" else {}
        return run(f"{contest}-paper", directory, output=output, set=speed_overrides | parse_overrides(set), **options)


def _create_churn_recipe(directory: Path, options: Options) -> dict[str, Any]:
    """Return the recipe that docs/orders.md writes for the generated files in `directory`."""
    return init(
        directory / "orders.csv",
        entity="customer",
        time="ordered_at",
        predict="churn",
        horizon="60d",
        active="90d",
        where="quantity > 0",
        table=directory / "products.csv",
        table_key="product_id",
        **options,
    )


def _move_generated_files(source: Path, destination: Path) -> None:
    """Move the files of `source`, but never replace a contest's real files, which have the same names."""
    paths = sorted(source.iterdir())
    for path in paths:
        target = destination / path.name
        if target.exists() and compute_file_digest(target) != compute_file_digest(path):
            raise UserError(f"--save: {target} exists and holds other data. Name another directory.")
    for path in paths:
        path.replace(destination / path.name)
