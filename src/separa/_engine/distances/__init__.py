"""Distance metrics, and the pairwise tile that computes them."""
