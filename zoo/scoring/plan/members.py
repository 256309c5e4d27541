"""Compiles the encoders, the models and the ensembles. Their formulas are traced from the batch code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from zoo.artifacts.model_config import ENCODERS, Predictor
from zoo.core.averaging import SeedAveragedModel, average_logits
from zoo.core.inputs import Binned, Fields, Sparse
from zoo.core.model import Ensemble, Model
from zoo.encoding.binned import BinEncoder
from zoo.encoding.fields import FieldEncoder
from zoo.encoding.sparse import MAX_STANDARD_DEVIATIONS, SparseEncoder, compute_knot_weights, compute_signed_log
from zoo.encoding.vocabulary import Vocabulary
from zoo.scoring.ensemble_step import EnsembleStep, scale_probabilities
from zoo.scoring.plan import interpreter
from zoo.scoring.plan.program import Call, ProgramBuilder, Register, Workspace
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_file import Pack

_CODES_PER_WORD = 32


@dataclass(frozen=True)
class _ModelInput:
    """`bind` returns a workspace's input, and the calls that complete it once `blocks` are ready."""

    blocks: Sequence[Register]
    bind: Callable[[Workspace], tuple[Any, list[Call]]]


def _overrides_with_predict(instance: object, base: type, method_name: str) -> bool:
    """Return whether `instance` overrides `method_name` of `base`, and no subclass changes `predict` afterwards."""
    owner = next(item for item in type(instance).__mro__ if {method_name, "predict"} & vars(item).keys())
    return owner is not base and method_name in vars(owner)


def compile_member(
    predictor: Predictor, states: Mapping[str, Pack], columns: Mapping[str, Register], builder: ProgramBuilder
) -> Register | None:
    """Return the probability of `predictor` for `columns`, or None if its input form is not compiled.

    `states` has the state of its encoder.
    """
    config = predictor.config
    encoder: Any = ENCODERS[config.model_class.input].model_validate(config.encoder_params)
    compile_input = _INPUT_COMPILERS.get(type(encoder))
    if compile_input is None or encoder.multi:
        return None
    model_input = compile_input(encoder, states[config.encoder_name], columns, builder)
    is_averaged = isinstance(predictor.model, SeedAveragedModel)
    models = predictor.model.models if isinstance(predictor.model, SeedAveragedModel) else [predictor.model]
    is_bindable = _overrides_with_predict(models[0], Model, "bind_scores")
    scores = [builder.allocate_registers() for _ in (models if is_bindable else models[:1])]

    def bind_models(workspace: Workspace) -> list[Call]:
        x, calls = model_input.bind(workspace)
        outputs = list(map(workspace.get_values, scores))
        if is_bindable:
            return [*calls, *(model.bind_scores(x, out) for model, out in zip(models, outputs, strict=True))]
        return [*calls, lambda: np.copyto(outputs[0], config.correct_probabilities(predictor.model.predict(x)))]

    phase = builder.add_calls(model_input.blocks, bind_models)
    for register in scores:
        register.phase = phase
    if not is_bindable:
        return scores[0]
    traced_scores: list[Any] = scores
    probabilities = [model.convert_scores(item) for model, item in zip(models, traced_scores, strict=True)]
    probability: Any = average_logits(probabilities) if is_averaged else probabilities[0]
    return cast(Register, config.correct_finite_probabilities(probability))


def compile_ensemble(step: EnsembleStep, outputs: Mapping[str, Any], builder: ProgramBuilder) -> Any:
    """Return the register of the probability of `step`. `outputs` has the registers of its members and its factor."""
    if _overrides_with_predict(step.model, Ensemble, "combine_columns"):
        probability = step.model.combine_columns(step.state, [outputs[name] for name in step.record.members.values()])
        return scale_probabilities(probability, outputs[step.record.factor] if step.record.factor else 1.0)
    inputs = {name: outputs[name] for name in filter(None, [*step.record.members.values(), step.record.factor])}
    out = builder.allocate_registers()

    def bind_ensemble(workspace: Workspace) -> list[Call]:
        values = {name: workspace.get_values(register) for name, register in inputs.items()}
        return [lambda: np.copyto(workspace.get_values(out), step.combine_members(values))]

    out.phase = builder.add_calls(list(inputs.values()), bind_ensemble)
    return out


def _compile_binned(
    encoder: BinEncoder, state: Pack, columns: Mapping[str, Register], builder: ProgramBuilder
) -> _ModelInput:
    all_cuts = zip(encoder.of, state.iter_chunks("cuts"), strict=True)
    block = builder.store_bytes([builder.assign_bins(columns[name], cuts) for name, cuts in all_cuts])

    def bind_input(workspace: Workspace) -> tuple[Binned, list[Call]]:
        return Binned(workspace.get_block(block, np.uint8, (len(encoder.of), workspace.capacity))), []

    return _ModelInput([block], bind_input)


def _tabulate_levels(vocabulary: Vocabulary, field: int) -> np.ndarray:
    """Return the level of each code of `field`. The last entry is that of all larger codes."""
    code_count = _CODES_PER_WORD * (vocabulary.starts[field + 1] - vocabulary.starts[field])
    return vocabulary.map_codes(np.arange(code_count + 1, dtype=np.int32)[None], field).ravel()


def _store_levels(vocabulary: Vocabulary, codes: Sequence[Register], builder: ProgramBuilder) -> Register:
    """Return the int32 (rows, fields) block of the levels of `codes`, which are the first fields of `vocabulary`."""
    levels = [builder.gather_values(_tabulate_levels(vocabulary, field), item) for field, item in enumerate(codes)]
    return builder.store_words([(interpreter.STORE_INT32, register) for register in levels])[0]


def _compile_fields(
    encoder: FieldEncoder, state: Pack, columns: Mapping[str, Register], builder: ProgramBuilder
) -> _ModelInput:
    cuts = dict(zip(encoder.numbers, state.iter_chunks("cuts"), strict=True))
    codes = [builder.assign_bins(columns[name], cuts[name]) if name in cuts else columns[name] for name in encoder.of]
    block = _store_levels(Vocabulary.from_state(state), codes, builder)

    def bind_input(workspace: Workspace) -> tuple[Fields, list[Call]]:
        return Fields(workspace.get_block(block, np.int32, (workspace.capacity, len(codes)))), []

    return _ModelInput([block], bind_input)


def _compile_sparse(
    encoder: SparseEncoder, state: Pack, columns: Mapping[str, Any], builder: ProgramBuilder
) -> _ModelInput:
    vocabulary = Vocabulary.from_state(state)
    field_count = len(encoder.of) - len(encoder.numbers)
    level_block = _store_levels(vocabulary, [columns[name] for name in encoder.of[:field_count]], builder)
    standardized = []
    for name, mean, scale in zip(encoder.numbers, state["mean"], state["scale"], strict=True):
        values = (compute_signed_log(columns[name]) - mean) * scale
        standardized.append((interpreter.STORE_FLOAT32, values.clip(-MAX_STANDARD_DEVIATIONS, MAX_STANDARD_DEVIATIONS)))
    number_block, number_count = builder.store_words(standardized)
    missing_levels = vocabulary.map_codes(np.arange(number_count, dtype=np.int32)[None], field_count).ravel()
    knot_counts = np.isfinite(state["knots"]).sum(axis=1)
    spline_columns = np.flatnonzero(knot_counts > 2)
    knots = state["knots"][spline_columns]
    spline_offsets = vocabulary.offsets[-1] + np.r_[0, knot_counts[spline_columns].cumsum()]

    def bind_input(workspace: Workspace) -> tuple[Sparse, list[Call]]:
        capacity = workspace.capacity
        levels = workspace.get_block(level_block, np.int32, (capacity, field_count))
        numbers = workspace.get_block(number_block, np.float32, (capacity, number_count))
        max_entry_count = max(1, capacity * (field_count + number_count + 2 * len(knots)))
        hot_levels = np.zeros(max_entry_count, np.int32)
        hot = Ragged(np.zeros(capacity + 1, np.int64), hot_levels, np.zeros(max_entry_count, np.float32))
        splines = (spline_columns, knots, spline_offsets, np.empty((1, len(knots)), np.float32))
        arguments = (levels, numbers, missing_levels, *splines, hot.starts, hot.levels, hot.values)
        return Sparse(hot, numbers), [partial(_write_sparse_rows, *arguments)]

    return _ModelInput([level_block, number_block], bind_input)


@kernel(allocates=False)
def _write_sparse_rows(
    levels: np.ndarray,
    numbers: np.ndarray,
    missing_levels: np.ndarray,
    spline_columns: np.ndarray,
    knots: np.ndarray,
    spline_offsets: np.ndarray,
    spline_numbers: np.ndarray,
    out_starts: np.ndarray,
    out_levels: np.ndarray,
    out_values: np.ndarray,
) -> None:
    """Write each row's entries in the order of `SparseEncoder`, and replace the NaNs of `numbers` with 0."""
    entry = 0
    for row in range(len(numbers)):
        for field in range(levels.shape[1]):
            out_levels[entry] = levels[row, field]
            out_values[entry] = 1
            entry += 1
        for index in range(len(spline_columns)):
            spline_numbers[0, index] = numbers[row, spline_columns[index]]
        for column in range(numbers.shape[1]):
            if np.isnan(numbers[row, column]):
                numbers[row, column] = 0
                out_levels[entry] = missing_levels[column]
                out_values[entry] = 1
                entry += 1
        compute_knot_weights(spline_numbers, knots, spline_offsets, out_levels[entry:], out_values[entry:])
        entry += 2 * len(spline_columns)
        out_starts[row + 1] = entry


_INPUT_COMPILERS: dict[type, Callable[..., _ModelInput]] = {
    BinEncoder: _compile_binned,
    FieldEncoder: _compile_fields,
    SparseEncoder: _compile_sparse,
}
