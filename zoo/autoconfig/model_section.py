"""Writes the features, the models and the ensemble. docs/accuracy.md has the evidence for each choice."""

from collections.abc import Mapping
from typing import Any

from zoo.autoconfig.calendar_columns import find_extrapolating_columns
from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.data_section import DataProfile
from zoo.autoconfig.date_features import iterate_date_features
from zoo.autoconfig.declarations import make_feature_name
from zoo.autoconfig.integer_encoding import LOW_CARDINALITY, IntegerEncoding
from zoo.autoconfig.recipe_writer import FeatureTable, RecipeBuilder
from zoo_featurestore.features.crosses import MAX_COLUMNS

# Up to this many rows, boosting is fast and noisy: its seeds are worth averaging, and its validation loss has plateaus.
MAX_SMALL_ROW_COUNT = 30_000
MAX_ORDINALS = 12
MAX_CATEGORICAL_COPIES = 12
MAX_SPLINE_COLUMNS = 50  # with more numeric columns, a spline for each overfits
# An FFM's time and variance grow with the square of its field count, so on wide data it takes the best columns.
MAX_FFM_COLUMNS = 64
SELECTED_FFM_COLUMNS = 40
SELECTED_SPLINE_COLUMNS = 24


def write_model_section(builder: RecipeBuilder, data: DataProfile, event_features: Mapping[str, FeatureTable]) -> None:
    """Write `[features]`, with `event_features` among them, then `[models]` and `[ensemble]`."""
    declared_features = builder.tables.pop("features", {})  # the caller applies the user's changes again

    def add_feature(name: str, table: FeatureTable, comment: str = "") -> str:
        while name in data.columns or builder.get_value("features", name):
            name += "_"
        builder.set_value("features", name, value=table, comment=comment)
        return name

    derived = [*iterate_date_features(builder, data.dates), *event_features.items()]
    tables = {add_feature(name, table): table for name, table in derived}
    categories = data.select_inputs("level")
    numbers = data.select_inputs("number")
    is_wide = len(categories) + len(numbers) > MAX_FFM_COLUMNS

    calendar_columns = []
    if data.dates.row_time and builder.get_value("data", "time", "period") != "none":
        calendar_columns = find_extrapolating_columns([*categories, *numbers], data.dates.row_time)

    copies = {}
    comment = "These whole numbers may also act as codes, so models get them as categories too."
    for column in [] if is_wide else _select_categorical_copies(data):
        if column in calendar_columns:
            continue
        table = {"kind": "block", "of": [column.header]}
        copies[column.name] = add_feature(make_feature_name("{}_category", column.name), table, comment)
        comment = ""

    crossed = [column.header for column in categories]
    for column in numbers:
        if column.cardinality <= LOW_CARDINALITY:
            crossed.append(column.header)
        elif column.name in copies:
            crossed.append(copies[column.name])
    crossed += [name for name, table in tables.items() if table["kind"] == "clock"]
    calendar_headers = [column.header for column in calendar_columns]
    crossed = [name for name in crossed if name not in calendar_headers]
    if len(crossed) > 1:
        comment = "The pairs and triples that matter, selected in each fit."
        add_feature("cross", {"kind": "crosses", "of": crossed[:MAX_COLUMNS]}, comment)

    ordinals = []
    comment = "Trees also get the numeric order of these codes, which may be that of their age or size."
    for column in _select_ordinals(data):
        table = {"kind": "ordinal", "of": column.header, "non_numeric": "missing"}
        ordinals.append(add_feature(make_feature_name("{}_order", column.name), table, comment))
        comment = ""
    builder.set_value("features", value=declared_features | builder.get_value("features", default={}))

    gbrt: dict[str, Any] = {"plugin": "gbrt"}
    if data.is_complete and len(data.counts) <= MAX_SMALL_ROW_COUNT:
        gbrt |= {"patience": 10, "refit_seeds": 3}
    comment = "Trees see each categorical column by its frequency and by its rate of positives (target encoding)."
    builder.set_value("models", "gbrt", value=gbrt, comment=comment)
    similarity_levels = [f"{name}_levels" for name, table in tables.items() if table["kind"] == "similar"]
    builder.set_value("models", "gbrt", "exclude", value=similarity_levels)

    ffm: dict[str, Any] = {"plugin": "ffm"}
    if is_wide:
        ffm["select"] = {"by": "gbrt", "top": SELECTED_FFM_COLUMNS}
    builder.set_value("models", "ffm", value=ffm)

    lr: dict[str, Any] = {"plugin": "lr", "patience": 0}
    if not event_features and len(numbers) <= MAX_SPLINE_COLUMNS:
        lr["knots"] = 7
    if not data.is_complete:
        lr |= {"min_count": 3, "iterations": 50}
    builder.set_value("models", "lr", value=lr)
    comment = ""
    if calendar_headers:
        comment = f"Only trees, which do not extrapolate, read the calendar: {', '.join(calendar_headers)}."
    for model in ("ffm", "lr"):
        builder.set_value("models", model, "exclude", value=[*ordinals, *calendar_headers], comment=comment)
    if not event_features and len(numbers) > MAX_SPLINE_COLUMNS:
        splines = {"knots": 16, "select": {"by": "gbrt", "top": SELECTED_SPLINE_COLUMNS}}
        comment = "On a wide table, only the best columns get a spline each."
        builder.set_value("models", "splines", value=lr | splines, comment=comment)
    comment = "A calibrated blend, weighted on the validation rows."
    builder.set_value("ensemble", value={"plugin": "logit"}, comment=comment)


def _select_categorical_copies(data: DataProfile) -> list[ColumnProfile]:
    """Return the ambiguous numeric columns, those with the most values first: bins already separate a few."""
    encoding = IntegerEncoding.NUMBER_AND_CATEGORY
    numbers = data.select_inputs("number")
    ambiguous = [column for column in numbers if not column.is_declared and column.integer_encoding is encoding]
    return sorted(ambiguous, key=lambda column: -column.cardinality)[:MAX_CATEGORICAL_COPIES]


def _select_ordinals(data: DataProfile) -> list[ColumnProfile]:
    """Return the categorical columns of whole numbers whose order may carry signal, those with most values first."""

    def has_order(column: ColumnProfile) -> bool:
        min_cardinality = LOW_CARDINALITY if column.naming.is_code else 2
        if column.cardinality <= min_cardinality or column.naming.is_entity or not column.is_integer:
            return False
        test_column = data.test_columns.get(column.name, column)
        return not column.has_invalid_numbers and not test_column.has_invalid_numbers

    ordered = filter(has_order, data.select_inputs("level"))
    return sorted(ordered, key=lambda column: -column.cardinality)[:MAX_ORDINALS]
