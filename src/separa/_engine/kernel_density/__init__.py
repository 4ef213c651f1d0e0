"""Kernel sums for density estimation and the Parzen classifiers."""
