"""Class scatter matrices and their eigenproblems."""
