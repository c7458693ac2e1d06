"""Least squares for costs, which cannot be negative."""

import numpy
from numpy.typing import NDArray

Floats = NDArray[numpy.float64]


def least_squares(x: Floats, y: Floats) -> Floats:
    """A term that comes out negative is dropped, and the rest fitted again."""
    x = x.copy()
    while (weights := numpy.linalg.lstsq(x, y)[0]).min() < -1e-15:
        x[:, weights.argmin()] = 0
    return numpy.asarray(weights.clip(min=0.0), numpy.float64)
