"""Chooses how each text column of a request is converted, and converts unusual cells with the batch readers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from zoo.scoring.plan import cell_kernels
from zoo.scoring.plan.program import ProgramBuilder, Register
from zoo.scoring.plan.text_kernels import compute_fingerprints
from zoo.scoring.row_source import RowSource
from zoo_featurestore.columns.dictionary import get_key_buffers
from zoo_featurestore.features.base import Part
from zoo_featurestore.features.parsed_values import Elapsed, Ordinal, ParsingSettings
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.canonical_levels import YEAR_LAST_DATE, fold_case, normalize_levels
from zoo_featurestore.readers.level_matching import MAX_INDEXED_LEVELS, NULL_SPELLINGS
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.readers.typed_sources import FrameSource

MAX_CACHED_TEXTS = 1024  # per conversion
MAX_CACHED_TEXT_LENGTH = 128
# A dictionary of this size may be that of a flag, in which "1" matches "yes". Null spellings come on top of its four.
MAX_FLAG_CARDINALITY = 5 + len(NULL_SPELLINGS)
_ISO_FORMATS = (None, "epoch", "%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S")


@dataclass(frozen=True)
class TextConversion:
    """Fills `register` from the texts of `column`: in the kernel where `mode` allows, else with `convert_batch`."""

    column: str
    register: Register
    mode: int
    kernel_parameters: Sequence[int]  # the fields from `cell_kernels.SUSPECTS_ADDRESS` on
    convert_batch: Callable[[list[str]], np.ndarray]
    code_register: Register | None = None
    _cache: dict[str, float] = field(default_factory=dict)

    def convert_texts(self, texts: Sequence[str]) -> list[float]:
        """Return the batch readers' values for `texts`, from a bounded cache where possible."""
        if len(texts) == 1 and (cached_value := self._cache.get(texts[0])) is not None:
            return [cached_value]
        values = {text: self._cache.get(text) for text in texts}
        if uncached_texts := [text for text, value in values.items() if value is None]:
            new_values = dict(zip(uncached_texts, self.convert_batch(uncached_texts).tolist(), strict=True))
            values |= new_values
            if len(self._cache) + len(new_values) > MAX_CACHED_TEXTS:
                self._cache.clear()
            self._cache.update({text: new_values[text] for text in new_values if len(text) <= MAX_CACHED_TEXT_LENGTH})
        return [values[text] for text in texts]  # type: ignore[misc]


def read_raw_batch(source: RowSource, columns: dict[str, list[object]]) -> RawBatch:
    """Return `columns`, which are keyed by normalized name and have equal lengths, as one batch of `source`."""
    frame = FrameSource(columns, source.spec)
    frame.columns = list(columns)  # the aliases have been applied already
    batch = next(frame.iter_batches(columns))
    return RawBatch(frame, batch, range(len(next(iter(batch.values())))))


class ConversionCompiler:
    """Creates the conversions of the text columns of `source`, with registers from `builder`."""

    def __init__(self, source: RowSource, builder: ProgramBuilder) -> None:
        self.conversions: list[TextConversion] = []
        self._source = source
        self._builder = builder
        self._code_conversions: dict[str, TextConversion] = {}

    def compile_time(self, name: str) -> Register:
        """Return the seconds of the time column `name`."""
        time = self._source.spec.time
        assert time
        mode = _choose_time_mode(time.format, time.zone)
        parameters = self._retain_suspects([self._list_missing_texts(name)])[0]
        return self._add_conversion(name, mode, parameters, partial(self._read_times, name)).register

    def compile_category(self, name: str) -> Register:
        """Return the codes of the categorical column `name`."""
        dictionary = self._source.pipeline.dictionaries[name]
        levels = dictionary.get_texts()
        missing_texts = self._list_missing_texts(name)
        is_indexed = len(levels) <= MAX_INDEXED_LEVELS
        spellings = fold_case(normalize_levels(levels)) if is_indexed else levels
        special_texts = pa.array([*NULL_SPELLINGS, "true", "false"])
        parameters, has_dates = self._retain_suspects([spellings, special_texts, missing_texts])
        mode = cell_kernels.IDENTIFIER_CATEGORY
        if has_dates or self._source.pipeline.matchers[name].may_hold_dates():
            mode = cell_kernels.DATE_CATEGORY
        has_year_last_dates = any(re.match(YEAR_LAST_DATE, level) for level in levels[:32].to_pylist())
        if len(levels) <= MAX_FLAG_CARDINALITY or has_year_last_dates:
            mode = cell_kernels.KNOWN_CATEGORY
        # An exact match is valid only if reading a level as a cell gives that level again.
        is_canonical = cells.read_texts(levels, self._source.spec.level_format > 1).equals(levels)
        if not is_canonical or (dictionary.find(missing_texts) >= 0).any():
            mode = cell_kernels.UNRECOGNIZED
        parameters += self._builder.retain_dictionary(dictionary)
        conversion = self._add_conversion(name, mode, parameters, partial(self._read_codes, name))
        self._code_conversions[name] = conversion
        return conversion.register

    def compile_parsed_value(self, feature: Ordinal | Elapsed, settings: ParsingSettings) -> Register:
        """Return `feature.parse_column` under `settings`. Its column must have been passed to `compile_category`."""
        name = feature.of
        mode = cell_kernels.INTEGER
        if isinstance(feature, Elapsed):
            mode = _choose_time_mode(feature.format, settings.zone)

        def parse_texts(texts: list[str]) -> np.ndarray:
            return feature.parse_column(self._read_part(name, texts), settings)

        return self._add_conversion(name, mode, (), parse_texts, self._code_conversions[name].register).register

    def _add_conversion(
        self,
        name: str,
        mode: int,
        parameters: Sequence[int],
        convert_batch: Callable[[list[str]], np.ndarray],
        code_register: Register | None = None,
    ) -> TextConversion:
        register = self._builder.allocate_registers()
        self.conversions.append(TextConversion(name, register, mode, parameters, convert_batch, code_register))
        return self.conversions[-1]

    def _list_missing_texts(self, name: str) -> pa.Array:
        return cells.read_texts(pa.array(self._source.spec.missing.get(name, ()), pa.string()))

    def _retain_suspects(self, text_arrays: Sequence[pa.Array]) -> tuple[list[int], bool]:
        """Return the address and count of the sorted fingerprints of `text_arrays`, and whether any is a date."""
        text_count = sum(map(len, text_arrays))
        self._builder.reserve_memory(4 * text_count)
        fingerprints = np.empty(text_count, np.uint32)
        has_dates = False
        start = 0
        for texts in filter(len, text_arrays):
            data, starts, _ = get_key_buffers(texts)
            has_dates |= compute_fingerprints(data, starts, fingerprints[start : start + len(texts)])
            start += len(texts)
        fingerprints.sort()
        return list(self._builder.retain_array(fingerprints)), has_dates

    def _read_times(self, name: str, texts: list[str]) -> np.ndarray:
        return np.asarray(read_raw_batch(self._source, {name: [*texts]}).read_typed(name))

    def _read_codes(self, name: str, texts: list[str]) -> np.ndarray:
        return np.minimum(self._read_part(name, texts)[name], len(self._source.pipeline.dictionaries[name]))

    def _read_part(self, name: str, texts: list[str]) -> Part:
        pipeline = self._source.pipeline
        batch = read_raw_batch(self._source, {name: [*texts]})
        pipeline.check_ambiguous_values(batch)
        overlays = pipeline.create_overlays([name])
        return Part({name: pipeline.evaluator.encode_column(name, batch.read_typed(name), overlays)}, overlays.get)


def _choose_time_mode(time_format: str | None, zone: str) -> int:
    if time_format not in _ISO_FORMATS:
        return cell_kernels.UNRECOGNIZED
    if zone != "UTC":
        return cell_kernels.LOCAL_TIME
    return cell_kernels.EPOCH_TIME if time_format == "epoch" else cell_kernels.UTC_TIME
