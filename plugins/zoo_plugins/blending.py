"""Code shared by the ensembles: weights by member name, weighted sums, and bounded regression.

Sums over rows use `einsum` and `sum`, never BLAS, whose rounding depends on its thread count and on the row count.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
lazy from scipy.optimize import lsq_linear

from zoo.plugin import State, UserError, check_array

MEMBER_PROBABILITY_EPSILON = 1e-12  # minimum distance of a probability from 0 and 1
BLOCK_SIZE = 1 << 13  # in rows; a block's temporary arrays stay in cache
WARM_START_ROW_COUNT = 1 << 17
MAX_NEWTON_ITERATIONS = 50
MAX_STEP_HALVINGS = 40
RELATIVE_TOLERANCE = 1e-7  # below this predicted relative decrease, the quadratic model is taken as exact

Weights = dict[str, Annotated[float, Field(ge=0)]]


class RowLosses(NamedTuple):
    """Each row's loss, and its first and second derivatives in the score."""

    values: np.ndarray
    gradients: np.ndarray
    curvatures: np.ndarray


class QuadraticModel(NamedTuple):
    """The second-order Taylor expansion of an objective."""

    value: float
    gradient: np.ndarray
    hessian: np.ndarray


def order_weights(weights: Mapping[str, float], members: Sequence[str]) -> np.ndarray:
    """Return `weights` in the order of `members`. Raise `UserError` if the names differ or every weight is 0."""
    if set(weights) != set(members):
        raise UserError(
            f"ensemble weights must have one key per member ({', '.join(members)}), got "
            f"{', '.join(weights) or 'no keys'}. Set a weight for each member, or omit `weights` to fit them."
        )
    if not any(weights.values()):
        raise UserError("ensemble weights must include a positive value, got all 0. Omit `weights` to fit them.")
    return np.array([weights[member] for member in members], np.float64)


def check_coefficients(state: State, **lengths: int) -> None:
    """Raise `CorruptFileError` unless each `state` array in `lengths` is a finite float64 vector of that length."""
    limit = float(np.finfo(np.float64).max)
    for name, length in lengths.items():
        check_array(name, state[name], dtype=np.float64, shape=(length,), minimum=-limit, maximum=limit)


def clip_and_transpose(predictions: np.ndarray) -> np.ndarray:
    """Return (rows, members) `predictions` as a new contiguous (members, rows) array, strictly between 0 and 1."""
    return np.clip(predictions.T, MEMBER_PROBABILITY_EPSILON, 1 - MEMBER_PROBABILITY_EPSILON, order="C")


def clip_probabilities(probability: np.ndarray) -> np.ndarray:
    """Return `probability` as a new array, strictly between 0 and 1."""
    return probability.clip(MEMBER_PROBABILITY_EPSILON, 1 - MEMBER_PROBABILITY_EPSILON)


def compute_weighted_sum(weights: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return Σ `weights[i]` · `columns[i]`, added in order."""
    return reduce(np.add, (weight * column for weight, column in zip(weights, columns, strict=True)))


def _iter_blocks(row_count: int) -> Iterator[slice]:
    return (slice(start, start + BLOCK_SIZE) for start in range(0, row_count, BLOCK_SIZE))


def combine_in_blocks(
    combine: Callable[[np.ndarray], np.ndarray], predictions: np.ndarray, epsilon: float = MEMBER_PROBABILITY_EPSILON
) -> np.ndarray:
    """Return `combine(predictions)`, computed in blocks of rows and clipped to [`epsilon`, 1 − `epsilon`]."""
    combined = np.empty(len(predictions))
    for block in _iter_blocks(len(predictions)):
        np.clip(combine(predictions[block]), epsilon, 1 - epsilon, out=combined[block])
    return combined


@dataclass(frozen=True)
class BoundedRegression:
    """Minimises  Σ weight · loss(x · columns, label) + ½ (x − mean)ᵀ precision (x − mean)  over x ≥ `lower_bounds`."""

    build_columns: Callable[[np.ndarray], np.ndarray]  # maps (rows, members) probabilities to (coefficients, rows)
    compute_losses: Callable[[np.ndarray, np.ndarray], RowLosses]  # of (score, label); convex in the score
    prior_mean: np.ndarray
    prior_precision: np.ndarray  # positive definite, so the solution is unique even for identical members
    lower_bounds: np.ndarray

    def fit(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the optimal x for the `held_out` predictions, their `label` and `weight`, by Newton's method.

        A large input is warm-started from the solution on a sample, and then needs only two or three passes.
        """
        x = self.prior_mean
        stride = len(label) // WARM_START_ROW_COUNT
        if stride > 3:
            x = self.fit(held_out[::stride], label[::stride], weight[::stride])
        current = self._expand_objective(x, held_out, label, weight)
        for _ in range(MAX_NEWTON_ITERATIONS):
            step = solve_bounded_step(current, self.lower_bounds - x)
            if -current.gradient @ step <= RELATIVE_TOLERANCE * current.value:
                return np.maximum(x + step, self.lower_bounds)
            for _ in range(MAX_STEP_HALVINGS):
                trial = self._expand_objective(x + step, held_out, label, weight)
                if trial.value < current.value:
                    break
                step /= 2
            else:
                return x
            x = np.maximum(x + step, self.lower_bounds)
            current = trial
        return x

    def _expand_objective(
        self, x: np.ndarray, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray
    ) -> QuadraticModel:
        gradient = self.prior_precision @ (x - self.prior_mean)
        hessian = self.prior_precision.copy()
        value = gradient @ (x - self.prior_mean) / 2
        for block in _iter_blocks(len(label)):
            columns = self.build_columns(held_out[block])
            losses = self.compute_losses(compute_weighted_sum(x, columns), label[block])
            value += (weight[block] * losses.values).sum()
            gradient += np.einsum("ir,r->i", columns, weight[block] * losses.gradients)
            hessian += np.einsum("ir,jr->ij", columns * (weight[block] * losses.curvatures), columns)
        return QuadraticModel(value, gradient, hessian)


def solve_bounded_step(model: QuadraticModel, lower_bounds: np.ndarray) -> np.ndarray:
    """Return the step s ≥ `lower_bounds` that minimises  g · s + ½ sᵀ H s,  for the gradient and Hessian of `model`.

    With H = Aᵀ A and g = −Aᵀ b this is the least-squares problem ½ ‖A s − b‖². A comes from the eigendecomposition:
    rounding can make H singular, where a Cholesky factorisation would fail. Such directions are left out of A.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(model.hessian)
    is_significant = eigenvalues > np.finfo(np.float64).eps * len(eigenvalues) * eigenvalues.max()
    roots = np.sqrt(eigenvalues[is_significant])
    basis = eigenvectors[:, is_significant].T
    matrix = roots[:, None] * basis
    target = -(basis @ model.gradient) / roots
    bounds = (lower_bounds, np.inf)
    return lsq_linear(matrix, target, bounds, method="bvls", tol=1e-14, max_iter=10 * len(lower_bounds)).x


def scale_to_effective_size(weight: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Return `weight` rescaled to sum to the effective sample size, so that priors do not depend on its unit.

    The factor is Kish's Σw / Σw², with each row counted by the squared error of its `label` about the base rate.
    """
    sums, squares = np.zeros((2, 2))  # each is indexed by the label
    for block in _iter_blocks(len(label)):
        is_positive = label[block] > 0
        sums += np.bincount(is_positive, weight[block], 2)
        squares += np.bincount(is_positive, np.square(weight[block], dtype=np.float64), 2)
    if not squares.any():
        return weight
    squared_errors = (sums[::-1] + MEMBER_PROBABILITY_EPSILON) ** 2
    return weight * ((squared_errors * sums).sum() / (squared_errors * squares).sum())
