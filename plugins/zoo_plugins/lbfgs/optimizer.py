"""Preconditioned L-BFGS for  loss(x) + ½ Σ l2ᵢ xᵢ² + Σ l1ᵢ |xᵢ|.  With an L1 term it is OWL-QN.

Vectors are float32 and are never modified once stored, so a state needs no copies. Sums are float64, in a fixed order.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zoo.plugin import State
from zoo_plugins.lbfgs.kernels import add_l2_penalty, add_then_dot, dot

HISTORY_SIZE = 6
SUFFICIENT_DECREASE = 1e-4  # the Armijo constant
INITIAL_STEP_LENGTH = 0.125  # without correction pairs, a diagonal preconditioner overshoots on correlated features
MAX_LINE_SEARCH_TRIALS = 20


@dataclass(frozen=True)
class Point:
    """The objective evaluated at `x`."""

    x: np.ndarray
    value: float
    gradient: np.ndarray  # excludes the L1 term


@dataclass(frozen=True)
class Objective:
    """A loss with elementwise L2 and L1 penalties."""

    loss: Callable[[np.ndarray], tuple[float, np.ndarray]]  # returns the loss at x, and its gradient as a new array
    precondition: Callable[[np.ndarray], np.ndarray]  # multiplies by an approximate inverse Hessian, into a new array
    l2: np.ndarray
    l1: np.ndarray | None = None

    def evaluate_at(self, x: np.ndarray) -> Point:
        """Return the penalised value and the gradient at `x`."""
        value, gradient = self.loss(x)
        value += add_l2_penalty(gradient, self.l2, x)
        if self.l1 is not None:
            value += dot(self.l1, np.abs(x))
        return Point(x, value, gradient)


class CorrectionPair(NamedTuple):
    """A step s, the change y of the gradient over that step, and s · y."""

    s: np.ndarray
    y: np.ndarray
    sy: float


class Lbfgs:
    """Minimises `objective` from `x`. With the `state` that `to_state` returned at `x`, it resumes bit for bit."""

    def __init__(self, objective: Objective, x: np.ndarray, state: State) -> None:
        self.objective = objective
        if "_gradient" in state:
            self.point = Point(x, state["_value"].item(), state["_gradient"])
        else:
            self.point = objective.evaluate_at(x)
        self._history: deque[CorrectionPair] = deque(maxlen=HISTORY_SIZE)  # oldest first
        for index in range(HISTORY_SIZE):
            if f"_s{index}" in state:
                s = state[f"_s{index}"]
                y = state[f"_y{index}"]
                self._history.append(CorrectionPair(s, y, dot(s, y)))

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the current value, the gradient and the correction pairs, under their stored keys."""
        state = {"_value": np.array([self.point.value]), "_gradient": self.point.gradient}
        for index, pair in enumerate(self._history):
            state |= {f"_s{index}": pair.s, f"_y{index}": pair.y}
        return state

    def run_iterations(self, iteration_count: int, tolerance: float) -> bool:
        """Run up to `iteration_count` iterations, and return False on convergence.

        Convergence means a predicted decrease of at most `tolerance` times the objective, or a failed line search.
        """
        for _ in range(iteration_count):
            descent = self._compute_steepest_descent()
            direction = self._compute_direction(descent)
            predicted_decrease = dot(direction, descent)
            if not predicted_decrease > tolerance * self.point.value:  # also true for NaN
                return False
            if not self._search_line(direction, predicted_decrease):
                return False
        return True

    def _compute_steepest_descent(self) -> np.ndarray:
        """Return the negative pseudo-gradient. Where x is 0, the L1 subgradient closest to the gradient is used."""
        x = self.point.x
        gradient = self.point.gradient
        l1 = self.objective.l1
        if l1 is None:
            return -gradient
        return (x == 0) * np.minimum(np.maximum(gradient, -l1), l1) - np.sign(x) * l1 - gradient

    def _compute_direction(self, descent: np.ndarray) -> np.ndarray:
        direction = self._apply_inverse_hessian(descent) if self._history else self.objective.precondition(descent)
        if self.objective.l1 is not None:  # a weight leaves 0 only in the direction of `descent`
            direction *= (self.point.x != 0) | (direction * descent > 0)
        return direction

    def _apply_inverse_hessian(self, vector: np.ndarray) -> np.ndarray:
        """The two-loop recursion. Each pass over memory fuses one update with the dot product for the next."""
        s, y, sy = zip(*self._history, strict=True)
        pair_count = len(self._history)
        alpha = [0.0] * pair_count
        q = vector.copy()
        product = dot(vector, s[-1])
        for i in reversed(range(pair_count)):
            alpha[i] = product / sy[i]
            product = add_then_dot(q, -alpha[i], y[i], s[max(i - 1, 0)])
        q = self.objective.precondition(q)
        q *= np.float32(sy[-1] / dot(y[-1], self.objective.precondition(y[-1])))
        product = dot(q, y[0])
        for i in range(pair_count):
            beta = product / sy[i]
            product = add_then_dot(q, alpha[i] - beta, s[i], y[min(i + 1, pair_count - 1)])
        return q

    def _search_line(self, direction: np.ndarray, predicted_decrease: float) -> bool:
        """Backtrack along `direction` by quadratic interpolation. Return whether a step met the Armijo condition."""
        current = self.point
        length = 1.0 if self._history else INITIAL_STEP_LENGTH
        for _ in range(MAX_LINE_SEARCH_TRIALS):
            x = current.x + np.float32(length) * direction
            if self.objective.l1 is not None:  # orthant projection: a penalised weight stops at 0
                x *= (x * current.x >= 0) | (self.objective.l1 == 0)
            trial = self.objective.evaluate_at(x)
            decrease = current.value - trial.value
            if decrease > SUFFICIENT_DECREASE * length * predicted_decrease:
                self._accept_point(trial)
                return True
            linear_decrease = predicted_decrease * length
            length *= max(0.1, linear_decrease / (2 * (linear_decrease - decrease)))
        return False

    def _accept_point(self, point: Point) -> None:
        s = point.x - self.point.x
        y = point.gradient - self.point.gradient
        if self.objective.l1 is not None:  # estimate the curvature only among the weights that moved
            y *= s != 0
        sy = dot(s, y)
        if sy > 0:  # a non-convex loss can have negative curvature
            self._history.append(CorrectionPair(s, y, sy))
        self.point = point
