"""Reduces any Arrow type to strings, numbers, booleans, dates, times, or lists of these."""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_INTERVAL_BRACKETS = {"left": ("[", ")"), "right": ("(", "]"), "both": ("[", "]"), "neither": ("(", ")")}
_PLAIN_TYPE_IDS = {
    arrow_type.id
    for arrow_type in (pa.string(), pa.large_string(), pa.int64(), pa.int32(), pa.float64(), pa.float32(), pa.bool_())
}
_BINARY_TYPE_IDS = {arrow_type.id for arrow_type in (pa.binary(), pa.large_binary(), pa.binary(1), pa.binary_view())}


@dataclass(frozen=True)
class Leaf:
    """A column after struct flattening: its dotted `name`, its top-level column `root`, and the path from there."""

    name: str
    root: str
    indices: tuple[int, ...]
    field: pa.Field

    def extract_array(self, root_array: pa.Array) -> pa.Array:
        """Return this column from `root_array`. A null struct gives null fields."""
        return pc.struct_field(root_array, list(self.indices)) if self.indices else root_array


def list_leaves(field: pa.Field) -> list[Leaf]:
    """Return `field` as one column or, if it is a struct, as one column for each field at any depth."""
    if not pa.types.is_struct(field.type) or _get_extension(field.type, field)[0] == "pandas.interval":
        return [Leaf(field.name, field.name, (), field)]
    return [
        Leaf(f"{field.name}.{leaf.name}", field.name, (index, *leaf.indices), leaf.field)
        for index, child in enumerate(field.type)
        for leaf in list_leaves(child)
    ]


def normalize_array(array: pa.Array, field: pa.Field | None = None, keep_weights: bool = False) -> pa.Array:
    """Return `array` in a plain type.

    `field` names the extension type if its library is not imported. With `keep_weights`, a map to numbers or a list
    of (key, number) structs stays a list of structs, which a multi-valued column reads as weighted levels.
    """
    array_type = array.type
    if array_type.id in _PLAIN_TYPE_IDS and (field is None or not field.metadata):
        return array
    extension_name, parameters = _get_extension(array_type, field)
    if extension_name:
        storage = array.storage if isinstance(array_type, pa.BaseExtensionType) else array
        return _normalize_extension(storage, extension_name, parameters)
    if pa.types.is_dictionary(array_type):
        values = normalize_array(array.dictionary)
        return array if values.type == array_type.value_type else values.take(array.indices)
    if pa.types.is_run_end_encoded(array_type):
        return normalize_array(pc.run_end_decode(array))
    if pa.types.is_string_view(array_type):
        return array.cast(pa.large_string())
    if pa.types.is_float16(array_type):
        return array.cast(pa.float32())
    if pa.types.is_duration(array_type):
        return pc.divide(array.cast(pa.int64()).cast(pa.float64(), safe=False), _UNITS_PER_SECOND[array_type.unit])
    if pa.types.is_interval(array_type):
        return _format_values(array, lambda span: f"P{span.months}M{span.days}DT{span.nanoseconds / 1e9:.15g}S")
    if array_type.id in _BINARY_TYPE_IDS:
        return _decode_binary(array)
    if pa.types.is_struct(array_type) or pa.types.is_union(array_type):
        return _format_values(array, format_json)
    return _normalize_list(array, keep_weights) if pa.types.is_nested(array_type) else array


def convert_to_unit_counts(array: pa.Array, field: pa.Field | None = None) -> pa.Array | None:
    """Return durations and pandas periods as format 1 read them, in counts of their unit. Return None for others."""
    if _get_extension(array.type, field)[0] == "pandas.period":
        return array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    value_type = getattr(array.type, "value_type", array.type)  # of a dictionary or a list
    return array if pa.types.is_duration(value_type) else None  # cast to string, a duration is its count


def format_json(value: Any) -> str:
    """Return the level of a nested `value`: compact JSON with sorted keys, no null fields, and scalars as strings."""
    return json.dumps(_stringify_scalars(value), sort_keys=True, ensure_ascii=False, separators=(",", ":"))


def _stringify_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stringify_scalars(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_stringify_scalars(item) for item in value]
    return str(value)


def _get_extension(array_type: pa.DataType, field: pa.Field | None) -> tuple[str, bytes]:
    """Return the name and the serialized parameters of an extension type, or an empty name for any other type."""
    if isinstance(array_type, pa.ExtensionType):
        return array_type.extension_name, array_type.__arrow_ext_serialize__()
    if isinstance(array_type, pa.BaseExtensionType):
        return array_type.extension_name, b""
    metadata = (field.metadata if field is not None else None) or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def _normalize_extension(storage: pa.Array, name: str, parameters: bytes) -> pa.Array:
    """Spell UUIDs and pandas intervals and periods as a CSV export would. Other extensions give their storage."""
    if name == "arrow.uuid":
        return _format_values(storage, lambda value: str(uuid.UUID(bytes=value)))
    if name == "arrow.bool8":
        return storage.cast(pa.bool_())
    if name == "pandas.interval":
        opening, closing = _INTERVAL_BRACKETS[json.loads(parameters)["closed"]]
        return _format_values(storage, lambda bounds: f"{opening}{bounds['left']}, {bounds['right']}{closing}")
    if name == "pandas.period":
        period_type = import_module("pandas").Period
        frequency = json.loads(parameters)["freq"]
        return _format_values(storage, lambda ordinal: str(period_type(ordinal=ordinal, freq=frequency)))
    return normalize_array(storage)


def _format_values(array: pa.Array, format_value: Callable[[Any], str]) -> pa.Array:
    return pa.array([None if value is None else format_value(value) for value in array.to_pylist()], pa.string())


def _decode_binary(array: pa.Array) -> pa.Array:
    """Return each value as text if it is UTF-8, and otherwise in hexadecimal."""
    try:
        return array.cast(pa.large_binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return _format_values(array, _decode_bytes)


def _decode_bytes(value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.hex()


def _normalize_list(array: pa.Array, keep_weights: bool) -> pa.Array:
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    items = array.flatten()
    if keep_weights and _is_weighted_level(items.type):
        keys, weights = items.flatten()
        items = pa.StructArray.from_arrays([normalize_array(keys), weights], ["index", "value"])
    elif pa.types.is_nested(items.type):
        items = _format_values(items, format_json)
    else:
        items = normalize_array(items)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = pa.array(np.r_[0, lengths.cumsum()], pa.int64())
    return pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())


def _is_weighted_level(item_type: pa.DataType) -> bool:
    if not pa.types.is_struct(item_type) or item_type.num_fields != 2:
        return False
    return pa.types.is_floating(item_type[1].type) or pa.types.is_integer(item_type[1].type)
