"""Base classes, parameter constraints and input validation."""
