"""Writes `[events.log]` for labels with a horizon, and derives the features that a retail analyst would build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from zoo.autoconfig import order_columns, screening
from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.declarations import declare_types, extend_column_list
from zoo.autoconfig.event_log_profile import LOG_PATH, EventLogProfile, is_action_column
from zoo.autoconfig.invalid_cells import TypedColumn, report_invalid_cells
from zoo.autoconfig.recipe_writer import FeatureTable, RecipeBuilder
from zoo.autoconfig.side_tables import MUTABLE_REASON, SideTableProfile
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.features.events.defaults import MAX_CATEGORIES, MAX_NUMERIC_COLUMNS, build_default_event_features
from zoo_featurestore.readers import raw_batch
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.sql.expressions import find_referenced_columns

MAX_CODE_LIST_SIZE = 300  # in a list of codes, NA may be North America or Namibia


def list_referenced_names(expression: str | None, option: str) -> list[str]:
    """Return the normalized columns that the SQL `expression`, the value of `option`, reads."""
    try:
        return [normalize_name(name) for name in find_referenced_columns(expression)] if expression else []
    except ValueError as error:
        raise UserError(f"{option}: {error}.") from None


@dataclass
class _ColumnRoles:
    """The normalized names of the columns that the default features read."""

    amount: str | None = None
    order: str | None = None
    categories: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)
    later_times: dict[str, list[str]] = field(default_factory=dict)


class OrderSectionWriter:
    """Completes the `[events.log]` table of `builder` for `log`, joined to `tables`.

    `keys` maps each entity column's name in the rows to that in the log. `amount` is a column or an SQL expression.
    """

    def __init__(
        self,
        builder: RecipeBuilder,
        log: EventLogProfile,
        keys: Mapping[str, str],
        tables: Sequence[SideTableProfile],
        amount: str | None,
    ) -> None:
        self._builder = builder
        self._log = log
        self._keys = keys
        self._tables = tables
        self._amount = amount
        self._columns = dict(log.columns)
        for table in tables:
            table.check_key(self._columns, log.sample.sources[0].name)
            self._columns |= {name: column for name, column in table.columns.items() if name not in self._columns}
        self._filter_names = self._require_columns(builder.get_value(*LOG_PATH, "where"), "--where")
        self._check_names(list(keys.values()), "--entity" if builder.get_value("labels") else "--key")
        self._used_names = {log.time.column.name, *keys.values()}
        self._excluded_names = set(log.ignored_names)

    def write_section(self) -> dict[str, FeatureTable]:
        """Assign the columns' roles, write them, and return the features."""
        roles = _ColumnRoles()
        roles.later_times = self._find_later_times()
        self._used_names.update(roles.later_times)
        self._exclude_order_totals(roles)
        roles.amount = self._write_amount(roles)
        if order := order_columns.find_order_id(self._list_candidates(roles, self._log.columns)):
            roles.order = order.name
            self._used_names.add(order.name)
        self._write_action(roles)
        self._select_attributes(roles)
        self._write_columns(roles)
        self._write_missing_keys()
        return build_default_event_features(
            LOG_PATH[-1],
            [row_key if row_key == log_key else f"{row_key}={log_key}" for row_key, log_key in self._keys.items()],
            self._builder.get_value("data", "horizon"),
            amount=roles.amount,
            order=roles.order,
            categories=roles.categories,
            numeric=roles.numbers,
            later_times=list(roles.later_times),
        )

    def _check_names(self, names: Sequence[str], option: str) -> None:
        known_names = {*self._columns, *map(normalize_name, self._builder.get_value(*LOG_PATH, "computed", default=()))}
        for name in names:
            if name not in known_names:
                suggestion = format_suggestion(name, known_names)
                raise UserError(f"{option}: {self._log.sample.sources[0].name} has no column {name!r}. {suggestion}")

    def _require_columns(self, expression: str | None, option: str) -> list[str]:
        names = list_referenced_names(expression, option)
        self._check_names(names, option)
        return [name for name in names if name in self._columns]

    def _list_candidates(self, roles: _ColumnRoles, columns: Mapping[str, ColumnProfile]) -> list[ColumnProfile]:
        """Return those of `columns` that have no role yet, and that are known at the time of the event."""
        hidden_names = {name for names in roles.later_times.values() for name in names}
        excluded_names = {*self._used_names, *hidden_names, *self._excluded_names}
        return [
            column
            for name, column in columns.items()
            if name not in excluded_names
            and column.column_type in ("level", "number")
            and not column.naming.is_mutable_state
            and not screening.find_unusable_reason(column)
        ]

    def _find_later_times(self) -> dict[str, list[str]]:
        log = self._log
        excluded_names = {*self._used_names, *log.ignored_names}
        columns = [column for name, column in log.columns.items() if name not in excluded_names]
        required_names = {*self._filter_names, *list_referenced_names(self._amount, "--amount")}
        attributes = [c for c in columns if c.column_type in ("level", "number") and c.name not in required_names]
        later_times = {}
        for time in (column for column in columns if order_columns.is_later_time(column, log.time)):
            names = [column.name for column in attributes if order_columns.is_known_with(column, time)]
            if order_columns.has_event_time_format(time, log.time):
                later_times[time.name] = names
                continue
            self._excluded_names.update(names)
            headers = ", ".join(repr(self._columns[name].header) for name in (time.name, *names))
            text = f"Excluded {headers}: a later time must be in the format of {log.time.column.header!r}."
            self._builder.add_note(*LOG_PATH, text=text)
        return later_times

    def _exclude_order_totals(self, roles: _ColumnRoles) -> None:
        """Keep the amounts that repeat on each line of an order from being summed over its lines."""
        order = order_columns.find_order_id(self._list_candidates(roles, self._log.columns))
        repeated = order_columns.list_order_level_columns(order, list(self._log.columns.values())) if order else []
        for column in repeated:
            if order_columns.is_total(column):
                self._excluded_names.add(column.name)
                text = (
                    f"{column.header!r} repeats on each line of an order, so its sum would count an order many times."
                )
                advice = "Check --amount." if self._amount else "It is not the amount of an event."
                self._builder.add_note(*LOG_PATH, text=f"{text} {advice}")

    def _write_amount(self, roles: _ColumnRoles) -> str | None:
        expression = self._amount or order_columns.find_amount(self._list_candidates(roles, self._columns))
        if expression is None:
            text = "No column is evidently the money of an event. If there is one, name it with --amount."
            self._builder.add_note(*LOG_PATH, text=text)
            return None
        names = self._require_columns(expression, "--amount")
        self._used_names.update(names)
        if not self._amount:
            self._builder.add_note(*LOG_PATH, text=f"The amount of an event is {expression} (--amount).")
        negative = [name for name in names if np.any(np.less(self._get_numbers(name), 0))]
        if negative and not self._filter_names:
            reference = order_columns.format_column_reference(self._columns[negative[0]].header)
            advice = f"To exclude returns, give --where '{reference} > 0'."
            text = f"Events with a negative {reference} count as orders. {advice}"
            self._builder.add_note(*LOG_PATH, text=text)
        for name in names:
            self._declare_numeric(name)
        if len(names) == 1 and normalize_name(expression.strip().strip('"')) == names[0]:
            if self._columns[names[0]].numbers is None:
                raise UserError(f"--amount: the column {names[0]!r} does not hold numbers.")
            return names[0]
        name = "amount"
        while name in self._columns:
            name += "_"
        self._builder.set_value(*LOG_PATH, "computed", name, value=expression)
        return name

    def _get_numbers(self, name: str) -> np.ndarray:
        numbers = self._columns[name].numbers
        return np.empty(0) if numbers is None else numbers

    def _declare_numeric(self, name: str) -> None:
        """Read the column `name` as numbers if it holds them, even if they are few enough to be categories."""
        column = self._columns[name]
        if column.column_type == "level" and column.numbers is not None and not column.naming.is_code:
            spec = column.spec.model_copy(update={"numeric": (*column.spec.numeric, name)})
            self._columns[name] = replace(column, spec=spec)

    def _write_action(self, roles: _ColumnRoles) -> None:
        action = self._builder.get_value(*LOG_PATH, "action")
        candidates = filter(is_action_column, self._list_candidates(roles, self._log.columns))
        action = action or next((column.header for column in candidates if column.name not in self._filter_names), None)
        if action:
            self._builder.set_value(*LOG_PATH, "action", value=action)
            self._used_names.add(normalize_name(action))

    def _select_attributes(self, roles: _ColumnRoles) -> None:
        for name in set(self._filter_names) - self._used_names:
            self._declare_numeric(name)
        candidates = [
            column
            for column in self._list_candidates(roles, self._columns)
            if not order_columns.is_calendar_part(column)
            and not screening.is_row_id(column, len(column.cells), is_complete=False)
        ]
        categories = sorted(
            (column for column in candidates if column.column_type == "level"),
            key=lambda column: (column.cardinality <= 2, column.cardinality),
        )
        roles.categories = [column.name for column in categories[:MAX_CATEGORIES]]
        roles.numbers = [column.name for column in candidates if column.column_type == "number"][:MAX_NUMERIC_COLUMNS]
        self._used_names.update(roles.categories, roles.numbers)

    def _write_columns(self, roles: _ColumnRoles) -> None:
        builder = self._builder
        log = self._log
        hidden_names = {name for names in roles.later_times.values() for name in names}
        read_names = {*self._used_names, *self._filter_names, *hidden_names}
        action = normalize_name(builder.get_value(*LOG_PATH, "action", default=""))
        untyped_names = {log.time.column.name, *self._keys.values(), *roles.later_times, roles.order, action}
        typed = [self._columns[name] for name in log.columns if name in read_names - untyped_names]
        typed = [column for column in typed if column.column_type != "multi"]
        declare_types(builder, LOG_PATH, typed, log.sample)
        if roles.amount and roles.amount not in self._columns:
            builder.set_value(
                *LOG_PATH, "numeric", value=[*builder.get_value(*LOG_PATH, "numeric", default=[]), roles.amount]
            )
        numeric = [TypedColumn(column) for column in typed if column.column_type == "number"]
        report_invalid_cells(builder, LOG_PATH, log.sample, numeric, raw_batch.iter_raw_batches)
        later_times = {
            self._columns[time].header: [self._columns[name].header for name in names]
            for time, names in roles.later_times.items()
        }
        comment = "Each of these times, and the columns listed with it, is hidden until it has passed."
        builder.set_value(*LOG_PATH, "later_times", value=later_times, comment=comment)
        unused = [column for name, column in log.columns.items() if name not in self._used_names | hidden_names]
        extend_column_list(builder, (*LOG_PATH, "ignore"), unused)
        for column in unused:
            if column.naming.is_mutable_state and column.name not in {*log.ignored_names, *self._filter_names}:
                builder.add_note(*LOG_PATH, text=f"Excluded {column.header!r}: {MUTABLE_REASON}.")
        self._write_tables(read_names)

    def _write_tables(self, read_names: set[str]) -> None:
        assigned_names = set(self._log.columns)
        read_names = read_names.union(*(table.option.key for table in self._tables))
        for table in self._tables:
            names = [name for name in table.columns if name in read_names - assigned_names]
            assigned_names.update(table.columns)
            if not names:
                self._builder.add_note(*LOG_PATH, text=f"No feature needs a column of the table {table.name!r}.")
                continue
            columns = [self._columns[name] for name in names]
            table.write_table(self._builder, (*LOG_PATH, "tables"), columns, self._keys.values())

    def _write_missing_keys(self) -> None:
        """Declare texts such as `NULL` in a key column as missing, or their events would form one entity."""
        for name in self._keys.values():
            column = self._log.columns.get(name)
            if column is None:
                continue
            texts = sorted(set(column.texts.filter(column.is_missing).unique().to_pylist()) - {""})
            if not column.naming.is_entity and column.cardinality <= MAX_CODE_LIST_SIZE:
                continue
            if placeholder := order_columns.find_placeholder_id(column):
                texts.append(placeholder)
                text = f"{column.header!r} is {placeholder!r} far more often than any id, so that is read as missing."
                self._builder.add_note(*LOG_PATH, text=text)
            if texts:
                self._builder.set_value(*LOG_PATH, "missing", column.header, value=texts)
