"""The RBF network classifier."""
