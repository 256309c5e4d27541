"""Searches for a sort order: a beam search by cheap passes over a sample, then full fits of the best orders."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from zoo.training.loader import PartitionLoader
from zoo.training.spec import FitSpec
from zoo.tuning.sort_order_sample import MAX_TRAINING_ROWS, SortOrderSample, estimate_sample_memory
from zoo.tuning.trials import TrialRunner
from zoo.workflow.project import Project
from zoo.workflow.selection import get_sort_by
from zoo_featurestore.dataset.split import TRAIN
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.executor import Task
from zoo_featurestore.storage.array_file import PackWriter
from zoo_featurestore.storage.cache import compute_content_key

SortOrder = tuple[str, ...]
BEAM_WIDTH = 3
MAX_SORT_COLUMNS = 3


def search_sort_order(runner: TrialRunner, trial_count: int) -> None:
    """Run up to `trial_count` trials of `sort_by` with `runner`. One has no order, so sorting must help to be kept."""
    pending_orders = None
    for round_size in runner.iter_round_sizes(trial_count):
        if pending_orders is None:
            pending_orders = _list_trial_orders(runner.project, runner.model_name)
        runner.run_round([{"sort_by": list(order)} for order in pending_orders[:round_size]])
        pending_orders = pending_orders[round_size:]
        if not pending_orders:
            return


def rank_sort_orders(project: Project, model_name: str) -> list[SortOrder]:
    """Return sort orders for the model `model_name` of `project`, in ascending order of their loss on a sample."""
    model_key = project.fits.compute_model_key(model_name)
    key = compute_content_key("orders", model_key, project.recipe.validation.model_dump())
    ranking = project.table.cache.get_or_build(key, partial(_write_ranking, project, model_name), "scores")[0]
    return [tuple(order) for order in ranking.meta["orders"]]


def beam_search(
    column_names: Sequence[str], compute_losses: Callable[[Sequence[SortOrder]], Sequence[float]]
) -> list[SortOrder]:
    """Return the orders of `column_names` that a beam search visits, in ascending order of `compute_losses`.

    Equal losses mean the same row order, as when a site determines its domain. Only the shortest such order is kept.
    """
    orders_by_loss: dict[float, SortOrder] = {}
    beam: list[SortOrder] = [()]
    ranked_orders: list[SortOrder] = []
    for length in range(1, MAX_SORT_COLUMNS + 1):
        orders = [(*prefix, name) for prefix in beam for name in column_names if name not in prefix]
        for order, loss in zip(orders, compute_losses(orders), strict=True):
            orders_by_loss.setdefault(loss, order)
        ranked_orders = [orders_by_loss[loss] for loss in sorted(orders_by_loss)]
        beam = [order for order in ranked_orders if len(order) == length][:BEAM_WIDTH]
    return ranked_orders


def _list_trial_orders(project: Project, model_name: str) -> list[SortOrder]:
    """Return the best ranked order, the empty order and the other ranked ones, without the model's present order."""
    ranked_orders: list[SortOrder] = []
    project.runtime.executor.run_graph({"orders": Task(rank_sort_orders, (project, model_name))}, ranked_orders.extend)
    project.workspace.log_message(f"Ranked {len(ranked_orders)} orders by a pass over a sample. Fitting the best.")
    orders = [ranked_orders[0], (), *ranked_orders[1:]]
    return [order for order in orders if order != get_sort_by(project.recipe, model_name)]


def _write_ranking(project: Project, model_name: str, writer: PackWriter) -> None:
    """Rank the orders on as many validation splits as have `MAX_TRAINING_ROWS` training rows together."""
    runtime = project.runtime
    splits = project.validation.splits
    split_count = max(1, MAX_TRAINING_ROWS // sum(splits[0].count_rows(TRAIN)))
    specs = [FitSpec(model_name, split) for split in splits[:split_count]]
    loaders = [project.fits.create_loader(spec) for spec in specs]
    column_names = _find_categorical_columns(loaders)
    if not column_names:
        raise UserError(f"models.{model_name} has no categorical column to sort by. Add a `bins` feature of a number.")
    required_bytes = sum(estimate_sample_memory(loader, len(column_names)) for loader in loaders)
    del loaders  # their encodings are not part of the reservation
    operation = f"The search over {len(column_names)} columns' orders"
    runtime.memory.check_fits(required_bytes, operation, "give the model fewer features")
    with runtime.memory.reserve(required_bytes):
        samples = [SortOrderSample(project.fits, spec, column_names) for spec in specs]

        def compute_losses(orders: Sequence[SortOrder]) -> list[float]:
            tracked_orders = runtime.progress.track_items("ranking orders", orders, len(orders))
            return [fmean(sample.compute_loss(order) for sample in samples) for order in tracked_orders]

        writer.meta["orders"] = beam_search(column_names, compute_losses)


def _find_categorical_columns(loaders: Sequence[PartitionLoader]) -> list[str]:
    """Return the categorical columns that all `loaders` have."""
    name_lists = [[name for name, column in loader.columns.items() if column.type == "level"] for loader in loaders]
    return [name for name in name_lists[0] if all(name in names for names in name_lists)]
