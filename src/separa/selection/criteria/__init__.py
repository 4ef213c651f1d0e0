"""Criteria that measure class separability."""

lazy from separa.selection.criteria.registry import CRITERIA as CRITERIA

__all__ = [name for name in dir() if not name.startswith("_")]
