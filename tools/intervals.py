"""Bootstrap intervals for the tables of bench_infill.py and bench_retrieve.py."""

import numpy as np
from numpy.typing import ArrayLike


def format_mean(values: ArrayLike, clusters: ArrayLike, number_format: str = ".3f") -> str:
    """Return the mean of `values` with a 95% interval. It resamples clusters, whose examples are dependent.

    For a paired comparison, pass the differences.
    """
    _, cluster_indices, counts = np.unique(clusters, return_inverse=True, return_counts=True)
    sums = np.bincount(cluster_indices, np.asarray(values, float))
    samples = np.random.default_rng(0).integers(len(sums), size=(10_000, len(sums)))
    low, high = np.quantile(sums[samples].sum(1) / counts[samples].sum(1), [0.025, 0.975])
    return f"{sums.sum() / counts.sum():{number_format}} ({low:{number_format}} to {high:{number_format}})"
