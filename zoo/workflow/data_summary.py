"""Reports the time model of a project's table, and refuses data whose labels or features it shows to be unsound."""

from collections.abc import Iterator

from zoo.workflow.project import Project
from zoo_featurestore.dataset.folds import describe_grouping
from zoo_featurestore.dataset.late_labels import PeriodRates, find_rate_collapse
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.times import format_period

MAX_PERIODS_SHOWN = 12


def _format_list(items: list[str]) -> str:
    return ", ".join(["...", *items[-MAX_PERIODS_SHOWN:]] if len(items) > MAX_PERIODS_SHOWN else items)


def describe_periods(table: Table) -> Iterator[str]:
    """Yield the row count and the positive rate of the last periods of `table`, if it has several periods."""
    if not table.spec.time or len(table.periods) < 2:
        return
    unit = table.spec.time.period
    counts = [f"{format_period(period, unit)} {count:,}" for period, (count, _) in table.periods.items()]
    yield f"Rows per {unit}: {_format_list(counts)}."
    rates = PeriodRates.from_table(table)
    pairs = zip(rates.periods.tolist(), rates.positive_counts / rates.row_counts, strict=True)
    percentages = [f"{format_period(period, unit)} {rate:.2%}" for period, rate in pairs]
    yield f"Positive rate per {unit}: {_format_list(percentages)}."


def check_late_labels(table: Table) -> Iterator[str]:
    """Raise `UserError` if the last labels of `table` look incomplete. If it declares a horizon, yield a warning."""
    spec = table.spec
    if not spec.time or (spec.horizon and not spec.horizon_seconds):
        return
    collapse = find_rate_collapse(PeriodRates.from_table(table))
    if collapse is None:
        return
    problem = collapse.describe(spec.time.period)
    if not spec.horizon:
        raise UserError(
            f"The last labels look incomplete: {problem}. State how long a label takes to become known with "
            "zoo init --horizon or data.horizon, such as --set data.horizon=3d, to exclude the immature rows. "
            "If the labels are complete, set it to 0d."
        )
    yield f"Warning: {problem}. If those labels are incomplete, increase data.horizon or set an earlier data.origin."


def check_feature_windows(project: Project) -> None:
    """Raise `UserError` if `project` has a horizon and a feature that reads later rows through the window `all`."""
    if not project.table.spec.horizon_seconds:
        return
    for name, feature in project.recipe.features.items():
        if getattr(feature, "window", None) == "all":
            raise UserError(
                f"features.{name}: window = 'all' reads rows within data.horizon after a row's time, which leaks its "
                "label. Use 'past' or 'other_periods'."
            )


def describe_purging(project: Project) -> Iterator[str]:
    """Yield notes on the fits of `project` that cross-fit by entity, and on test rows that precede a known label."""
    table = project.table
    if not table.spec.horizon_seconds:
        return
    assert table.spec.time
    splits = [*project.validation.splits, project.final_split]
    if unpurged_count := sum(split.metadata.purge is None for split in splits):
        yield (
            f"In {unpurged_count} of {len(splits)} fits, the training rows span too little time for purged target "
            f"encodings, so these use seeded folds{describe_grouping(table)}."
        )
    if not table.test_rows:
        return
    times = table.test_rows.columns[table.spec.time.column]
    last_time = max(int(times.read_array(index).max()) for index in range(table.training_partition_count))
    known_time = last_time + table.spec.horizon_seconds
    first_test_time = min(int(times.read_array(index).min()) for index in table.test_rows.partitions)
    if first_test_time < known_time:
        yield (
            f"Warning: the test rows start at {format_time(first_test_time)}, but the last training label is known "
            f"only at {format_time(known_time)}. To score them as production would have, set data.origin = "
            f"'{format_time(first_test_time)}'."
        )
