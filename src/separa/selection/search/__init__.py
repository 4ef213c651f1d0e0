"""Search algorithms over feature subsets."""
