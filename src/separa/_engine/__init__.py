"""The numerical engines. They take and return arrays, without scikit-learn or pandas."""
