"""Aligned locally linear embedding and simplex weights: Eq. 1 to 8 of the manifold paper."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment, nnls
from scipy.sparse.linalg import eigsh

from hil_drivers.core.arrays import AnyArray, FloatArray, IntArray
from hil_drivers.core.jit import compile_kernel

EMBEDDING_DIMENSIONS = 3
RIDGE_FRACTION = 1e-3  # regularisation of the local Gram matrix, as a fraction of its trace

TIE_BREAK_RIDGE = 1e-6


class NeighbourCombination(NamedTuple):
    """An affine combination of samples: their indices and weights."""

    neighbours: IntArray
    weights: FloatArray  # normalised to a sum of 1

    def combine_values(self, values: AnyArray) -> AnyArray:
        """Return the weighted sum of `values`, which has one entry per sample (Eq. 6 and 7)."""
        selected = values[self.neighbours]
        return (self.weights @ selected.reshape(len(selected), -1)).reshape(selected.shape[1:])


class NeighbourReconstructor:
    """Reconstructs a vector from its `neighbour_count` nearest rows of `samples`."""

    def __init__(self, samples: FloatArray, neighbour_count: int) -> None:
        self._mean = samples.mean(axis=0)
        self._samples = samples - self._mean
        self._products = (self._samples @ self._samples.T).astype(float)
        self._neighbour_count = min(neighbour_count, len(samples) - 1)

    def reconstruct_sample(self, sample: FloatArray) -> tuple[NeighbourCombination, float]:
        """Return the combination that reconstructs `sample` (Eq. 1), and its squared error."""
        sample = sample - self._mean
        products, squared_norm = (self._samples @ sample).astype(float), float(sample @ sample)
        neighbours, weights, squared_error = _reconstruct_from_products(
            self._products, products, squared_norm, self._neighbour_count, -1
        )
        return NeighbourCombination(neighbours, weights), squared_error

    def compute_weight_matrix(self) -> tuple[FloatArray, FloatArray]:
        """Reconstruct each sample from the others; return the weights and squared errors."""
        return _reconstruct_all_samples(self._products, self._neighbour_count)


def compute_embeddings(
    weights: Sequence[FloatArray], matching_features: Sequence[FloatArray], mu: float, sigma: float
) -> list[FloatArray]:
    """Return each slice's (sample, 3) embedding (Eq. 2), from its reconstruction `weights`.

    Samples of adjacent slices are paired by `matching_features`, with a Gaussian kernel of width
    `sigma`. `mu` is the weight of that alignment.
    """
    residuals = [np.eye(len(matrix)) - matrix for matrix in weights]
    blocks = [sparse.coo_array(residual.T @ residual) for residual in residuals]
    cost: Any = sparse.block_diag(blocks, "csc")  # Eq. 3
    starts = np.cumsum([0, *map(len, weights)])
    for slice_index, (lower, upper) in enumerate(pairwise(matching_features)):
        lower_indices, upper_indices, similarity = _match_samples(lower, upper, sigma)
        indices = (
            np.tile(np.arange(len(lower_indices)), 2),
            np.r_[lower_indices + starts[slice_index], upper_indices + starts[slice_index + 1]],
        )
        root = np.sqrt(mu * similarity)
        differences = sparse.csc_array(
            (np.r_[root, -root], indices), (len(lower_indices), starts[-1])
        )
        cost = cost + differences.T @ differences  # Eq. 4
    start = np.random.default_rng(0).standard_normal(starts[-1])
    values, vectors = eigsh(cost, EMBEDDING_DIMENSIONS + 1, sigma=-1e-6, v0=start)
    # The first eigenvector is constant.
    embedding = vectors[:, np.argsort(values)[1:]] * np.sqrt(starts[-1])
    return np.split(embedding, starts[1:-1])


def _match_samples(
    lower: FloatArray, upper: FloatArray, sigma: float
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the best one-to-one pairs of rows of `lower` and `upper`, and their Eq. 5 values."""
    squared_distances = (
        (lower**2).sum(axis=1)[:, None] + (upper**2).sum(axis=1) - 2 * lower @ upper.T
    )
    similarity = np.exp(-squared_distances / (squared_distances.max() + 1e-30) / (2 * sigma**2))
    lower_indices, upper_indices = linear_sum_assignment(similarity, maximize=True)
    return lower_indices, upper_indices, similarity[lower_indices, upper_indices]


@compile_kernel
def _reconstruct_from_products(
    sample_products: FloatArray,
    products: FloatArray,
    squared_norm: float,
    neighbour_count: int,
    excluded_index: int,
) -> tuple[IntArray, FloatArray, float]:
    """Return the neighbours, weights and squared error of one sample, from dot products.

    `sample_products` are those between the stored samples, `products` those of each with the new
    sample, and `squared_norm` is the new sample's own. An `excluded_index` of -1 excludes no
    sample.
    """
    squared_distances = np.diag(sample_products) - 2 * products
    if excluded_index >= 0:
        squared_distances[excluded_index] = np.inf
    nearest, gram = (
        np.argsort(squared_distances)[:neighbour_count],
        np.empty((neighbour_count, neighbour_count)),
    )
    for i, a in enumerate(nearest):
        for j, b in enumerate(nearest):
            gram[i, j] = sample_products[a, b] - products[a] - products[b] + squared_norm
    ridge = RIDGE_FRACTION * abs(np.trace(gram)) + 1e-12
    weights = np.linalg.solve(gram + ridge * np.eye(neighbour_count), np.ones(neighbour_count))
    weights /= weights.sum()
    return nearest, weights, float(weights @ gram @ weights)


@compile_kernel
def _reconstruct_all_samples(
    sample_products: FloatArray, neighbour_count: int
) -> tuple[FloatArray, FloatArray]:
    matrix, squared_errors = np.zeros_like(sample_products), np.empty(len(sample_products))
    for i in range(len(sample_products)):
        nearest, weights, squared_errors[i] = _reconstruct_from_products(
            sample_products, sample_products[i], sample_products[i, i], neighbour_count, i
        )
        for j in range(neighbour_count):
            matrix[i, nearest[j]] = weights[j]
    return matrix, squared_errors


def find_nearest_indices(squared_distances: FloatArray, count: int) -> IntArray:
    """Return the indices of the `count` smallest `squared_distances`, in no particular order."""
    return (
        np.argpartition(squared_distances, count - 1)[:count]
        if count < len(squared_distances)
        else np.arange(len(squared_distances))
    )


def solve_simplex_weights(gram: FloatArray, ridge: float = TIE_BREAK_RIDGE) -> FloatArray:
    """Return the non-negative weights, summing to 1, that best reconstruct the current state.

    `gram` holds the dot products of the past states' differences from the current one. `ridge`, a
    fraction of their mean squared distance, makes the weights more uniform.
    """
    count = len(gram)
    root = np.linalg.cholesky(gram / (gram.trace() / count or 1) + ridge * np.eye(count)).T
    # The cost is homogeneous, so any penalty on the sum differing from 1 gives the right ratios.
    weights = nnls(np.vstack([root, np.ones(count)]), np.eye(count + 1)[-1], maxiter=50 * count)[0]
    return weights / weights.sum()


def fit_convex_combination(
    past_states: FloatArray, state: FloatArray, count: int, ridge: float = TIE_BREAK_RIDGE
) -> NeighbourCombination:
    """Return the convex combination of the `count` nearest `past_states` that best fits `state`.

    `ridge` is passed to `solve_simplex_weights`.
    """
    differences = (past_states - state).astype(float)
    neighbours = find_nearest_indices(np.einsum("ij,ij->i", differences, differences), count)
    return NeighbourCombination(
        neighbours,
        solve_simplex_weights(differences[neighbours] @ differences[neighbours].T, ridge),
    )
