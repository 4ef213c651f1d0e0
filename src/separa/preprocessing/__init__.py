"""Encoding of raw tables as numbers, and detection of identifier columns and groups."""

lazy from separa.preprocessing.encoder import TableEncoder as TableEncoder

__all__ = [name for name in dir() if not name.startswith("_")]
