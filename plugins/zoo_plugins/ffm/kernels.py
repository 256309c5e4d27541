"""The passes over rows. For each block: assign slots, compute the scores and residuals, then update the factors."""

from typing import NamedTuple, Self

import numpy as np

from zoo.kernels import kernel
from zoo.vectors import inline_kernel
from zoo_plugins.ffm.interactions import add_item_scores, update_item_factors
from zoo_plugins.ffm.layout import WorkPlan
from zoo_plugins.ffm.lines import AdaGrad
from zoo_plugins.ffm.scheduler import Scheduler, claim_task, wait_for_phase
from zoo_plugins.ffm.slots import Block, Slots, assign_slots, sum_slot_weights
from zoo_plugins.fields.activation import sigmoid
from zoo_plugins.fields.arrays import MultiValuedFields

SLOT_PHASE, SCORE_PHASE, RESIDUAL_PHASE, UPDATE_PHASE = range(4)
RESIDUAL_TASK_ROWS = 256


class ScoreBuffers(NamedTuple):
    """The outputs of the forward pass."""

    chunk_scores: np.ndarray  # float32 (chunks, block rows)
    residuals: np.ndarray  # float32 (block rows,)
    probabilities: np.ndarray  # float64 (rows,)

    @classmethod
    def allocate(cls, plan: WorkPlan, block_size: int, row_count: int) -> Self:
        """Return the buffers for the chunks of `plan` and `row_count` rows, in blocks of `block_size`."""
        chunk_scores = np.empty((len(plan.chunk_starts) - 1, block_size), np.float32)
        return cls(chunk_scores, np.empty(block_size, np.float32), np.empty(row_count))


@inline_kernel
def _compute_chunk_scores(
    factors: np.ndarray, plan: WorkPlan, chunk: int, slots: Slots, block: Block, lines: np.ndarray, scores: ScoreBuffers
) -> None:
    chunk_scores = scores.chunk_scores[chunk]
    for row in range(block.stop - block.start):
        chunk_scores[row] = 0
    for item in range(plan.chunk_starts[chunk], plan.chunk_starts[chunk + 1]):
        add_item_scores(factors, plan, item, slots, block, lines, chunk_scores)


@inline_kernel
def _compute_probabilities(
    plan: WorkPlan, bias: float, scores: ScoreBuffers, block: Block, start: int, stop: int
) -> None:
    """Write p = σ(bias + (2 / n) Σ chunk scores) for rows `start` up to `stop` of `block`, summing in chunk order."""
    probabilities = scores.probabilities[block.start + start : block.start + stop]
    for row in range(len(probabilities)):
        probabilities[row] = 0
    for chunk in range(len(scores.chunk_scores)):
        chunk_scores = scores.chunk_scores[chunk][start:]
        for row in range(len(probabilities)):
            probabilities[row] += chunk_scores[row]
    for row in range(len(probabilities)):
        probabilities[row] = sigmoid(bias + plan.scale * probabilities[row])


@kernel(allocates=False)
def train_rows(
    factors: np.ndarray,
    bias: float,
    plan: WorkPlan,
    optimizer: AdaGrad,
    levels: np.ndarray,
    multi: MultiValuedFields,
    label: np.ndarray,
    weight: np.ndarray,
    slots: Slots,
    scores: ScoreBuffers,
    start_row: int,
    stop_row: int,
    scheduler: Scheduler,
    worker: int,
    lines: np.ndarray,
) -> None:
    """Run `worker`'s tasks of predicting and training on rows `start_row` up to `stop_row`.

    All workers of `scheduler` call this concurrently, with the same arguments except for `worker` and `lines`.
    """
    completed_count = 0
    chunk_count = len(plan.chunk_starts) - 1
    block_size = len(scores.residuals)
    for block_start in range(start_row, stop_row, block_size):
        block = Block(levels, multi, block_start, min(block_start + block_size, stop_row))
        row_count = block.stop - block.start
        is_prediction_row = row_count == 1 and weight[block.start] == 0
        residual_task_count = -(-row_count // RESIDUAL_TASK_ROWS)
        update_task_count = 0 if is_prediction_row else chunk_count
        for phase, task_count in enumerate((len(factors), chunk_count, residual_task_count, update_task_count)):
            claimed_count = 0
            for attempt in range(task_count):
                task = claim_task(scheduler, worker, attempt, task_count, completed_count)
                if task < 0:
                    continue
                claimed_count += 1
                if phase == SLOT_PHASE:
                    assign_slots(slots, block, task)
                    sum_slot_weights(slots, block, task, weight)
                elif phase == SCORE_PHASE:
                    _compute_chunk_scores(factors, plan, task, slots, block, lines, scores)
                elif phase == RESIDUAL_PHASE:
                    start = task * RESIDUAL_TASK_ROWS
                    stop = min((task + 1) * RESIDUAL_TASK_ROWS, row_count)
                    _compute_probabilities(plan, bias, scores, block, start, stop)
                    for row in range(block.start + start, block.start + stop):
                        error = scores.probabilities[row] - label[row]
                        scores.residuals[row - block.start] = weight[row] * error * plan.scale
                elif phase == UPDATE_PHASE:
                    for item in range(plan.chunk_starts[task], plan.chunk_starts[task + 1]):
                        update_item_factors(factors, optimizer, plan, item, slots, block, lines, scores.residuals)
            completed_count += task_count
            wait_for_phase(scheduler, claimed_count, completed_count)


@kernel(allocates=False)
def predict_rows(
    factors: np.ndarray,
    bias: float,
    plan: WorkPlan,
    levels: np.ndarray,
    multi: MultiValuedFields,
    slots: Slots,
    scores: ScoreBuffers,
    lines: np.ndarray,
) -> None:
    """Write the probability of each row of `levels` and `multi` to `scores.probabilities`, on one thread."""
    block_size = len(scores.residuals)
    for block_start in range(0, len(levels), block_size):
        block = Block(levels, multi, block_start, min(block_start + block_size, len(levels)))
        for group in range(len(factors)):
            assign_slots(slots, block, group)
        for chunk in range(len(scores.chunk_scores)):
            _compute_chunk_scores(factors, plan, chunk, slots, block, lines, scores)
        _compute_probabilities(plan, bias, scores, block, 0, block.stop - block_start)
