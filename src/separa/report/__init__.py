"""Matplotlib plots and self-contained HTML reports."""
