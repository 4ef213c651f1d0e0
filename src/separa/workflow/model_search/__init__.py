"""Recognizer and its search over candidate models."""
