"""Hartigan's k-means."""
