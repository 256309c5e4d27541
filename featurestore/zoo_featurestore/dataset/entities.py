"""Finds the column that identifies the entity: the rows of one entity have correlated labels."""

from zoo_featurestore.dataset.table import Table

# An undeclared entity column has at least MIN_ENTITY_COUNT categories, with this many rows each on average.
MIN_ENTITY_COUNT = 50
MIN_ROWS_PER_ENTITY = 1.5
MAX_ROWS_PER_ENTITY = 400


def find_entity_column(table: Table) -> str | None:
    """Return the column of `table` whose rows share a fold, or None.

    It is `data.group`, or else the column of `data.entity` with the most categories. With a horizon and neither key,
    it is the categorical column with the most categories among those that could be an entity.
    """
    spec = table.spec
    if spec.group:
        return spec.group
    candidates = list(spec.entity)
    if not candidates and spec.horizon_seconds:
        candidates = [name for name in table.column_names if _could_be_entity(table, name)]
    return max(candidates, key=lambda name: table.columns[name].cardinality, default=None)


def _could_be_entity(table: Table, name: str) -> bool:
    column = table.columns[name]
    if column.type != "level" or column.cardinality < MIN_ENTITY_COUNT:
        return False
    return MIN_ROWS_PER_ENTITY <= table.metadata.row_count / column.cardinality <= MAX_ROWS_PER_ENTITY
