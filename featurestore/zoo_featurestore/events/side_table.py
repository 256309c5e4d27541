"""Reads a side table into a state file.

the unprefixed arrays          the dictionary of the keys; key code k is on line k + 1
cells/COLUMN                   the code or the number on each line; line 0 is empty, for rows without a match
cells/COLUMN/dictionary/...    the dictionary of a categorical column
keys/COLUMN/dictionary/...     the dictionary of each column of a composite key; absent in format 1
meta["matches_spellings"]      True if keys are normalized before matching; absent in format 1
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.column import load_dictionary
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.schema import TableSpec
from zoo_featurestore.readers.cells import read_texts
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.readers.raw_batch import RawBatch, iter_raw_batches
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_checks import check_array, check_dictionary
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key


def open_table_sources(spec: TableSpec, directory: Path | str) -> list[Source]:
    """Open the files of `spec`, relative to `directory`."""
    return spec.open_sources(directory, {*spec.key, *spec.columns}, "tables.file")


def materialize_side_table(spec: TableSpec, sources: Sequence[Source], cache: Cache, runtime: Runtime) -> Pack:
    """Return the state of the table of `spec` in `sources`, from `cache` if it was built before."""
    digests = [source.compute_digest() for source in sources]
    key = compute_content_key("side table", compute_code_version(__name__), spec.model_dump(mode="json"), digests)
    (state,) = cache.get_or_build(key, partial(write_side_table, spec, sources, runtime), "state")
    return state


def write_side_table(spec: TableSpec, sources: Sequence[Source], runtime: Runtime, state: PackWriter) -> None:
    """Write the table of `spec` in `sources` to `state`. Raise `UserError` for an empty or a duplicate key."""
    keys = Dictionary()
    key_dictionaries = {column: Dictionary() for column in spec.key} if len(spec.key) > 1 else {}
    dictionaries = {column: Dictionary() for column in spec.columns if column not in spec.numeric}
    for column in spec.columns:
        empty_value = dictionaries[column].add(pa.array([""])) if column in dictionaries else np.full(1, np.nan)
        state.add(f"cells/{column}", empty_value)
    for source in sources:
        for batch in iter_raw_batches(source, {*spec.key, *spec.columns}):
            key_texts = {column: batch.convert_column(column, read_texts) for column in spec.key}
            _add_unique_keys(batch, key_texts, keys)
            for column, dictionary in key_dictionaries.items():
                dictionary.add(key_texts[column])
            for column in spec.columns:
                values = batch.read_typed(column)
                encoded = dictionaries[column].add(values) if column in dictionaries else np.asarray(values)
                state.add(f"cells/{column}", encoded)
            all_dictionaries = (keys, *key_dictionaries.values(), *dictionaries.values())
            required_bytes = 2 * sum(dictionary.nbytes for dictionary in all_dictionaries)
            runtime.memory.check_fits(required_bytes, f"Encoding the categories of {source.name}")
    if not len(keys):
        raise UserError(f"{source.name} has no rows.")
    for column, dictionary in dictionaries.items():
        state.update(dictionary.to_arrays(), f"cells/{column}/dictionary/")
    for column, dictionary in key_dictionaries.items():
        state.update(dictionary.to_arrays(), f"keys/{column}/dictionary/")
    state.meta["matches_spellings"] = True
    state.update(keys.to_arrays())


def check_side_table(spec: TableSpec, state: Pack) -> None:
    """Raise `CorruptFileError` unless `state` has a valid value in each column of `spec` for each key."""
    check_array("data", state["data"], shape=[None])
    shape = [check_dictionary(state, "") + 1]
    for column in spec.columns:
        name = f"cells/{column}"
        if column in spec.numeric:
            check_array(name, state[name], dtype=np.floating, shape=shape)
        else:
            cardinality = len(state[f"{name}/dictionary/starts"]) - 1
            check_array(name, state[name], dtype=np.int32, shape=shape, minimum=0, maximum=cardinality - 1)


def load_table_column(state: Pack, column: str) -> tuple[np.ndarray, Dictionary | None]:
    """Return the value of `column` on each line of the table in `state`, and its dictionary if it is categorical."""
    name = f"cells/{column}"
    return state[name], load_dictionary(state, name)


class SideTableIndex:
    """Finds keys in the table of `spec` that `state` stores."""

    def __init__(self, spec: TableSpec, state: Pack) -> None:
        # A composite key is normalized column by column, and format 1 matches keys exactly.
        normalizes_key = len(spec.key) == 1 and state.meta.get("matches_spellings")
        self._key_matcher = LevelMatcher(
            Dictionary.from_arrays(state), None if normalizes_key else 0, match_nulls=False
        )
        self._column_matchers = {}
        for column in spec.key:
            if dictionary := load_dictionary(state, f"keys/{column}"):
                self._column_matchers[column] = LevelMatcher(dictionary, match_nulls=False)

    def find_lines(self, key_texts: Mapping[str, pa.Array]) -> np.ndarray:
        """Return each row's line, from 1, or 0 without a match. `key_texts` has the key columns in the spec's order."""
        texts = dict(key_texts)
        for column, matcher in self._column_matchers.items():
            texts[column] = matcher.canonicalize_texts(texts[column])
        return self._key_matcher.find(_join_key_columns(list(texts.values()))) + np.int32(1)


def _join_key_columns(columns: Sequence[pa.Array]) -> pa.Array:
    """Return one text per row. Each value is prefixed with its length, so distinct keys give distinct texts."""
    if len(columns) == 1:
        return columns[0]
    pieces = []
    for texts in columns:
        pieces.append(pc.binary_length(texts).cast(pa.int64()).cast(pa.string()))
        pieces.append(texts.cast(pa.string()))
    return pc.binary_join_element_wise(*pieces, ":")


def _add_unique_keys(batch: RawBatch, key_texts: Mapping[str, pa.Array], keys: Dictionary) -> None:
    for column, texts in key_texts.items():
        empty_row = pc.index(texts, "").as_py()
        if empty_row >= 0:
            location = batch.source.locate_row(batch.row_indices[empty_row])
            raise UserError(f"{location}: the key {column!r} is empty. Remove the line.")
    expected_codes = len(keys) + np.arange(len(batch))
    duplicates = np.flatnonzero(keys.add(_join_key_columns(list(key_texts.values()))) != expected_codes)
    if len(duplicates):
        row = duplicates[0]
        key = ", ".join(f"{column} = {texts[row].as_py()!r}" for column, texts in key_texts.items())
        raise UserError(
            f"{batch.source.locate_row(batch.row_indices[row])}: a second line with {key}. "
            "A side table has one line per key; remove one, or read the file as [events]."
        )
