"""The step driver: the only code that runs a feature and names, encodes and stores its outputs.

Stored partitions (training, test rows, history replay) go through `fit_step` or `evaluate_partitions`, and then
`write_outputs`. Batches in memory (scoring, explanations) go through `StepEvaluator.evaluate_batch`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from zoo_featurestore.columns.column import ColumnWriter, UnencodedValues, Values, encode_values, needs_encoding
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import (
    Feature,
    Lookup,
    LookupResult,
    Part,
    Rows,
    get_outputs_by_suffix,
    map_lookup,
    name_outputs,
)
from zoo_featurestore.graph.resolver import is_internal_name
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.readers.raw_batch import InvalidLevelError
from zoo_featurestore.storage.array_file import Pack


@dataclass(frozen=True)
class Step:
    """A feature with its fitted `state`."""

    name: str
    feature: Feature
    state: Pack
    input_producers: Mapping[str, str | None]  # each input column, and the step that outputs it; None if it is raw
    dependency_states: Mapping[str, Pack]

    def open_lookup(self) -> Lookup | None:
        """Load the state, and return the lookup function, or None if the step outputs no column."""
        return self.feature.lookup(self.state, self.dependency_states)


def fit_step(feature: Feature, rows: Rows, partitions: range) -> Iterator[LookupResult]:
    """Fit `feature` on `rows` into `rows.state`, and return its results for each of `partitions`."""
    rows.state.update(feature.fit(rows))
    return feature.compute_partitions(replace(rows, partitions=partitions))


def evaluate_partitions(step: Step, lookup: Lookup | None, rows: Rows, partitions: range) -> Iterator[LookupResult]:
    """Return the results of the fitted `step` for each of `partitions` of `rows`.

    They come from `lookup`. Without one, a step that requires history is replayed over all of `rows`.
    """
    if lookup is None and step.feature.requires_history:
        return step.feature.replay_history(rows, step.state, partitions)
    return map_lookup(step.feature, step.state, lookup, replace(rows, partitions=partitions))


def write_outputs(
    results: Iterable[LookupResult],
    writer: ColumnWriter,
    rows: Rows,
    encode: Callable[[str, UnencodedValues], Values] | None = None,
) -> None:
    """Append each partition's `results` to `writer`, by suffix, within the memory budget of `rows`.

    `encode` maps a suffix and its values to codes. By default, the dictionaries of `writer` do.
    """
    for result in results:
        for suffix, values in get_outputs_by_suffix(result).items():
            writer.add(suffix, encode(suffix, values) if encode else values)
        rows.runtime.memory.check_fits(2 * writer.nbytes, "Encoding its categories")


class StepEvaluator:
    """Runs fitted steps on prediction rows, and encodes columns with the stored `dictionaries`.

    `matchers` match other spellings of the raw columns' categories. It is safe to share between threads.
    """

    def __init__(self, dictionaries: Mapping[str, Dictionary], matchers: Mapping[str, LevelMatcher]) -> None:
        self._encoders = {name: matchers.get(name, stored).find_or_next for name, stored in dictionaries.items()}

    def encode_column(self, column: str, values: UnencodedValues, overlays: Mapping[str, Dictionary]) -> Values:
        """Encode the `values` of `column`. Unseen categories share one code, unless the column is in `overlays`."""
        if not needs_encoding(values):
            return values  # type: ignore[return-value]
        return encode_values(values, overlays[column].add if column in overlays else self._encoders[column])

    def evaluate_batch(
        self, name: str, lookup: Lookup, part: Part, overlays: Mapping[str, Dictionary]
    ) -> dict[str, Values]:
        """Return the output columns of the step `name` for `part`, from its `lookup`, encoded with `overlays`."""
        try:
            result = lookup(part)
        except InvalidLevelError:  # the caller adds the file and the line
            raise
        except UserError as error:
            raise UserError(error if is_internal_name(name) else f"features.{name}: {error}") from None
        outputs = name_outputs(name, get_outputs_by_suffix(result))
        return {column: self.encode_column(column, values, overlays) for column, values in outputs.items()}
