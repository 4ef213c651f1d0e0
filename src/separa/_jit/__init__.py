"""Compilation with Numba, which no other package imports."""
