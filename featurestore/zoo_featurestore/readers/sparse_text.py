"""libffm text, `label field:index:value ...`, and libsvm text, `label index:value ...`.

A libsvm file has one multi-valued column, `features`. A libffm file has a column `field<n>` for each field: categorical
if the first lines give it one index with the value 1, numeric if that index is always the same, and else multi-valued.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.column import ColumnType
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.cells import CellError
from zoo_featurestore.readers.delimited_text import TextFile
from zoo_featurestore.readers.file_probe import FileProbe
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.settings import normalize_name

_FORMATS_BY_SUFFIX = {
    ".ffm": "libffm",
    ".libffm": "libffm",
    ".svm": "libsvm",
    ".libsvm": "libsvm",
    ".svmlight": "libsvm",
}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ENTRY = {"libffm": rf"(\d{{1,9}}):(\d+):({_NUMBER})", "libsvm": rf"()(\d+):({_NUMBER})"}
_LINE = {name: rf"^(?:[^\s:]+|{entry})(?:\s+{entry})*$" for name, entry in _ENTRY.items()}
_TYPE_INFERENCE_LINES = 5_000
MAX_MAGNITUDE = 1e15  # models sum the squares of values in float32, which overflows at 3e38
_IGNORED_TEXT = r"#.*|\bqid:\d+"


def open_sparse_text(probe: FileProbe) -> SparseFile | None:
    """Open the file of `probe` if it is libffm or libsvm text."""
    lines = probe.read_first_lines()
    text_format = _detect_text_format(probe.file, lines, probe.spec)
    return None if text_format == "csv" else SparseFile(probe.file, lines, text_format, probe.spec, probe.expected)


def _detect_text_format(file: FilePath, lines: Sequence[str], spec: FileSpec) -> str:
    """Return the format that `spec` gives, else that of the suffix of `file`, else that of the first of `lines`."""
    if spec.format or spec.names:
        return spec.format or "csv"
    for suffix in file.suffixes[-2:]:
        if suffix.lower() in _FORMATS_BY_SUFFIX:
            return _FORMATS_BY_SUFFIX[suffix.lower()]
    first_line = next(filter(None, (re.sub(_IGNORED_TEXT, "", line).strip() for line in lines)), "")
    return next((name for name, pattern in _LINE.items() if ":" in first_line and re.match(pattern, first_line)), "csv")


@dataclass(frozen=True)
class _Entries:
    """The entries of one field in a batch of `row_count` rows, in row order."""

    row_count: int
    rows: np.ndarray
    indices: pa.Array  # as text
    values: np.ndarray


class SparseFile(Source):
    """A file in `text_format`, "libffm" or "libsvm". Its first `lines` and the `expected` names give the columns."""

    has_implicit_row_ids = True
    is_line_based = True
    is_sparse = True

    def __init__(
        self, file: FilePath, lines: list[str], text_format: str, spec: FileSpec, expected: Collection[str]
    ) -> None:
        self.set_file(file)
        self._format = text_format
        self._comment_rows: list[int] = []  # indices among the rows of `_lines`
        self._lines = TextFile(file, lines, FileSpec(names=("line",), separator="\x1f", encoding=spec.encoding), ())
        self._label_column = spec.aliases.get("label", "label")
        self._field_numbers = {"features": 0}
        self._types: dict[str, ColumnType] = {"features": "multi"}
        if text_format == "libffm":
            self._types = _infer_field_types(lines[:_TYPE_INFERENCE_LINES])
            self._field_numbers = {
                name: int(name.removeprefix("field"))
                for name in (*self._types, *expected, *spec.multi)
                if re.fullmatch(r"field(0|[1-9]\d*)", name)
            }
        super().__init__(str(file), ["label", *sorted(self._field_numbers, key=self._field_numbers.__getitem__)], spec)

    def infer_recipe_keys(self) -> dict[str, Any]:
        """Return `aliases`, `numeric` and `multi`, completed with the label and the inferred field types."""
        declared = {*self.spec.numeric, *self.spec.multi}
        types = {name: column_type for name, column_type in self._types.items() if name not in declared}
        label = getattr(self.spec, "label", None)
        return {
            "aliases": self.spec.aliases | ({"label": normalize_name(label)} if isinstance(label, str) else {}),
            "numeric": (*self.spec.numeric, *(name for name in types if types[name] == "number")),
            "multi": self.spec.multi | {name: " " for name in types if types[name] == "multi"},
        }

    def locate_row(self, row: int) -> str:
        """Return the file name and the line number of the row with index `row`."""
        for comment_row in self._comment_rows:
            if comment_row <= row:
                row += 1
        return self._lines.locate_row(row)

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        self.get_column_indices(requested_columns)
        self._comment_rows = []
        row_count = 0
        numeric_indices: dict[str, pa.Scalar] = {}
        for batch in self._lines.iter_batches(["line"]):
            lines = pc.ascii_trim_whitespace(pc.replace_substring_regex(batch["line"], _IGNORED_TEXT, ""))
            has_content = pc.binary_length(lines).to_numpy() > 0
            self._comment_rows += (row_count + len(self._comment_rows) + np.flatnonzero(~has_content)).tolist()
            if has_content.any():
                try:
                    yield self._parse_lines(lines.filter(has_content), requested_columns, numeric_indices)
                except CellError as error:
                    raise UserError(f"{self.locate_row(row_count + error.row)}: {error.problem}.") from None
            row_count += int(has_content.sum())

    def _parse_lines(
        self, lines: pa.Array, requested_columns: Collection[str], numeric_indices: dict[str, pa.Scalar]
    ) -> Batch:
        self._check_syntax(lines)
        words = pc.ascii_split_whitespace(lines)
        split_words = pc.split_pattern(words.flatten(), ":")
        tokens = split_words.flatten()
        token_offsets = split_words.offsets.to_numpy()
        is_entry = np.diff(token_offsets) > 1
        rows = pc.list_parent_indices(words).to_numpy()[is_entry]
        entry_ends = token_offsets[1:][is_entry]  # an entry's last tokens are its field, index and value
        values = _parse_values(tokens.take(entry_ends - 1), rows)
        fields = np.zeros_like(rows)
        if self._format == "libffm":
            fields = tokens.take(entry_ends - 3).cast(pa.int32()).to_numpy()
        if self._label_column in requested_columns:
            self._check_known_fields(fields, rows)
        order = np.argsort(fields, kind="stable")
        sorted_fields = fields[order]
        columns = {}
        for name in requested_columns:
            if name == self._label_column:
                first_words = words.offsets.to_numpy()[:-1]
                columns[name] = pc.if_else(is_entry[first_words], "", tokens.take(token_offsets[first_words]))
                continue
            start, stop = sorted_fields.searchsorted(np.array([0, 1], fields.dtype) + self._field_numbers[name])
            selected = order[start:stop]
            entries = _Entries(len(lines), rows[selected], tokens.take(entry_ends[selected] - 2), values[selected])
            columns[name] = _build_column(name, self.spec.get_column_type(name), entries, numeric_indices)
        return columns

    def _check_syntax(self, lines: pa.Array) -> None:
        row = pc.index(pc.match_substring_regex(lines, _LINE[self._format]), False).as_py()
        if row >= 0:
            entry = "field:index:value" if self._format == "libffm" else "index:value"
            raise CellError(row, f"a line of {self._format} text must be a label and then {entry} entries. Correct it")

    def _check_known_fields(self, fields: np.ndarray, rows: np.ndarray) -> None:
        is_unknown = ~np.isin(fields, list(self._field_numbers.values()))
        if is_unknown.any():
            entry = is_unknown.argmax()
            raise _build_field_error(rows[entry], f"field{fields[entry]}", "is in none of the first lines")


def _parse_values(texts: pa.Array, rows: np.ndarray) -> np.ndarray:
    values = texts.cast(pa.float64()).to_numpy()
    is_too_large = np.abs(values) > MAX_MAGNITUDE
    if is_too_large.any():
        entry = int(is_too_large.argmax())
        problem = f"the value {texts[entry].as_py()} is too large; its magnitude must be at most {MAX_MAGNITUDE:g}"
        raise CellError(rows[entry], f"{problem}. Correct it, or rescale the feature")
    return values


def _infer_field_types(lines: Sequence[str]) -> dict[str, ColumnType]:
    entries_by_field = defaultdict(list)
    for row, line in enumerate(lines):
        for field, index, value in re.findall(_ENTRY["libffm"], line.partition("#")[0]):
            entries_by_field[f"field{int(field)}"].append((row, index, float(value)))
    types: dict[str, ColumnType] = {}
    for name, entries in entries_by_field.items():
        rows, indices, values = map(set, zip(*entries, strict=True))
        if len(rows) < len(entries):
            types[name] = "multi"
        elif values == {1}:
            types[name] = "level"
        else:
            types[name] = "number" if len(indices) == 1 else "multi"
    return types


def _build_column(
    name: str, column_type: ColumnType, entries: _Entries, numeric_indices: dict[str, pa.Scalar]
) -> pa.Array:
    """Return the `entries` of the field `name` as a column. `numeric_indices` records each numeric field's index."""
    rows = entries.rows
    starts = np.r_[0, np.bincount(rows, minlength=entries.row_count).cumsum()]
    if column_type == "multi":
        items = pa.StructArray.from_arrays([entries.indices, entries.values], ["index", "value"])
        return pa.LargeListArray.from_arrays(starts, items)
    is_invalid = np.diff(rows, prepend=-1) == 0  # a second entry in a row
    if column_type != "number":
        is_invalid |= entries.values != 1
    elif len(rows):
        expected_index = numeric_indices.setdefault(name, entries.indices[0])
        is_invalid |= pc.not_equal(entries.indices, expected_index).to_numpy(zero_copy_only=False)
    if is_invalid.any():
        expected = "one value of one index" if column_type == "number" else "one index with the value 1"
        raise _build_field_error(rows[is_invalid.argmax()], name, f"is not {expected}, as in the first training lines")
    if column_type == "number":
        return pa.array(np.bincount(rows, entries.values, entries.row_count))  # an absent entry is 0, as in libffm
    return entries.indices.take(pa.array(starts[:-1], mask=np.diff(starts) == 0))


def _build_field_error(row: int, name: str, problem: str) -> CellError:
    return CellError(row, f'{name} {problem}. Train with multi = {{ {name} = " " }} in the recipe')
