"""Least squares for costs, which cannot be negative."""

import numpy
from numpy.typing import NDArray

Floats = NDArray[numpy.float64]


def least_squares(x: Floats, y: Floats) -> Floats:
    """A term that comes out negative is dropped, and the rest fitted again."""
    weights, kept = numpy.zeros(x.shape[1]), list(range(x.shape[1]))
    while (found := numpy.linalg.lstsq(x[:, kept], y)[0]).min(initial=0) < 0:
        del kept[found.argmin()]
    weights[kept] = found
    return weights
