"""RBF layers, their solvers, and metric learning."""
