"""Readers for tables and images."""
