"""Nonparametric density estimation, by kernels and by nearest neighbors."""

lazy from separa.density.knn import KNNDensity as KNNDensity
lazy from separa.density.parzen import ParzenDensity as ParzenDensity

__all__ = [name for name in dir() if not name.startswith("_")]
