"""Greedy selection of feature crosses by a score test against an additive logistic model.

The additive model gives each row a residual r = y - p of variance h = p (1 - p). If a cross is informative, two rows
in one of its cells have correlated residuals, and its score is large:

    z = Σ w Σ (r r' + u h h') / √(Σ w² Σ h h'),  over cells and their pairs of rows
    w = 1 / (1 + PRIOR_VARIANCE Σ h)²

Fitting an effect that two rows share makes their residuals negatively correlated. The term in u, the largest posterior
variance of such an effect, corrects most of that. The best cross is added to the model, which lowers the scores of its
near duplicates, and the triples that contain it become candidates.

Only pairs of rows from different spans count. With spans of time, a cross then scores only if its effect persists.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import combinations

import numpy as np

from zoo_featurestore.runtime.jit import kernel

PRIOR_VARIANCE = 0.3  # in logits; the score is most sensitive to effects of this variance
SWEEP_COUNT = 3
MIN_CARDINALITY_RATIO = 1.02  # with fewer cells than this times a subset's, the subset nearly determines the cross
_HASH_BITS = 18  # cells are hashed to buckets; a collision only adds noise to a score
Cross = tuple[int, ...]  # column indexes


@dataclass
class _Term:
    """The effects of one column or cross."""

    codes: np.ndarray  # of each row, consecutive from 0
    effects: np.ndarray  # of each code
    prior_variance: float = PRIOR_VARIANCE
    posterior_variances: np.ndarray = field(init=False)  # of each row's effect


class _AdditiveModel:
    """logit p = intercept + one effect per term, under normal priors whose variances are estimated."""

    def __init__(self, labels: np.ndarray) -> None:
        self.terms: dict[Cross, _Term] = {}
        self._labels = labels
        self._logits = np.full(len(labels), math.log(labels.mean() / (1 - labels.mean())))

    def add_term(self, cross: Cross, codes: np.ndarray) -> _Term:
        levels, dense_codes = np.unique(codes, return_inverse=True)
        self.terms[cross] = _Term(dense_codes, np.zeros(len(levels)))
        return self.terms[cross]

    def get_subset_terms(self, cross: Cross) -> list[_Term]:
        return [term for members, term in self.terms.items() if set(members) < set(cross)]

    def is_redundant(self, cross: Cross, codes: np.ndarray) -> bool:
        """Return whether a subset of `cross`, or another term, divides the rows into nearly the cells of `codes`."""
        cardinality = len(np.unique(codes))
        if cardinality <= MIN_CARDINALITY_RATIO * max(len(term.effects) for term in self.get_subset_terms(cross)):
            return True
        for term in self.terms.values():
            smaller, larger = sorted((cardinality, len(term.effects)))
            max_cardinality = MIN_CARDINALITY_RATIO * smaller
            if larger <= max_cardinality and len(np.unique((term.codes << _HASH_BITS) + codes)) <= max_cardinality:
                return True
        return False

    def compute_residuals(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's residual and its variance."""
        p = 1 / (1 + np.exp(-self._logits.clip(-30, 30)))
        return self._labels - p, p * (1 - p)

    def update_term(self, term: _Term) -> None:
        """Take one Newton step on the effects of `term`, and estimate its prior variance again."""
        gradients, hessians = (np.bincount(term.codes, values) for values in self.compute_residuals())
        precisions = hessians + 1 / term.prior_variance
        step = ((gradients - term.effects / term.prior_variance) / precisions).clip(-1.5, 1.5)
        term.effects += step
        self._logits += step[term.codes]
        term.posterior_variances = (1 / precisions)[term.codes]
        term.prior_variance = ((term.effects**2).sum() + PRIOR_VARIANCE) / ((hessians / precisions).sum() + 1)


def select_crosses(codes: np.ndarray, labels: np.ndarray, span_starts: np.ndarray, min_score: float) -> Iterator[Cross]:
    """Yield the crosses of the (columns, rows) `codes` that score at least `min_score` for `labels`, best first.

    `span_starts` has the first row of each span, and then the row count.
    A score rarely increases as the model grows, so only the best candidate's is recomputed (lazy greedy selection).
    """
    model = _AdditiveModel(labels)
    column_terms = [model.add_term((index,), column) for index, column in enumerate(codes)]
    for _ in range(SWEEP_COUNT):
        for term in column_terms:
            model.update_term(term)
    residuals = model.compute_residuals()
    bucket_sums = np.zeros((1 << _HASH_BITS, 4))
    buckets = np.empty(len(labels), np.int32)

    def score_candidate(cross: Cross) -> tuple[float, Cross]:
        """Return the heap entry of `cross`, its negated score first, and fill `buckets`."""
        variances = reduce(np.maximum, (term.posterior_variances for term in model.get_subset_terms(cross)))
        return -_score_cross(codes, np.array(cross), span_starts, *residuals, variances, bucket_sums, buckets), cross

    heap = sorted(map(score_candidate, combinations(range(len(codes)), 2)))
    visited: set[Cross] = set()
    while heap and -heap[0][0] >= min_score:
        entry = score_candidate(heapq.heappop(heap)[1])
        negated_score, cross = entry
        if -negated_score < min_score or (heap and entry > heap[0]):
            heapq.heappush(heap, entry)
            continue
        if model.is_redundant(cross, buckets):
            continue
        yield cross
        term = model.add_term(cross, buckets)
        for _ in range(SWEEP_COUNT):
            model.update_term(term)
        residuals = model.compute_residuals()
        if len(cross) == 2:
            triples = {tuple(sorted({*cross, index})) for index in range(len(codes))} - visited - {cross}
            for triple in sorted(triples):
                heapq.heappush(heap, score_candidate(triple))
            visited |= triples


@kernel(allocates=False)
def _score_cross(
    codes: np.ndarray,
    cross: np.ndarray,
    span_starts: np.ndarray,
    r: np.ndarray,
    h: np.ndarray,
    u: np.ndarray,
    bucket_sums: np.ndarray,
    buckets: np.ndarray,
) -> float:
    """Return the score z of the module's formula, and write each row's bucket to `buckets`.

    A row of `bucket_sums` accumulates Σ r, Σ h and the two inner sums. It is zero on entry and on return.
    """
    for row in range(len(r)):
        word = np.uint64(0)
        for member in cross:
            word = (word ^ (word >> np.uint64(29)) ^ np.uint64(codes[member, row] + 1)) * np.uint64(0x9E3779B97F4A7C15)
        buckets[row] = word >> np.uint64(64 - _HASH_BITS)
    for span in range(len(span_starts) - 1):
        for row in range(np.uint64(span_starts[span]), np.uint64(span_starts[span + 1])):
            index = np.uint64(buckets[row])
            bucket_sums[index, 2] += r[row] * bucket_sums[index, 0] + u[row] * h[row] * bucket_sums[index, 1]
            bucket_sums[index, 3] += h[row] * bucket_sums[index, 1]
        for row in range(np.uint64(span_starts[span]), np.uint64(span_starts[span + 1])):
            index = np.uint64(buckets[row])
            bucket_sums[index, 0] += r[row]
            bucket_sums[index, 1] += h[row]
    total = 0.0
    variance = 1e-12
    for bucket in buckets:
        w = 1 / (1 + PRIOR_VARIANCE * bucket_sums[bucket, 1]) ** 2
        total += w * bucket_sums[bucket, 2]
        variance += w * w * bucket_sums[bucket, 3]
        for column in range(4):
            bucket_sums[bucket, column] = 0
    return total / math.sqrt(variance)
