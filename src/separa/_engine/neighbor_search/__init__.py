"""Exact nearest-neighbor search by filter and refine."""
