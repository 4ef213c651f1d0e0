"""Readers for tables and images, and the model file."""

lazy from separa.io.model_file.persistence import load as load
lazy from separa.io.model_file.persistence import save as save
lazy from separa.io.readers.dataset import read_dataset as read_dataset

__all__ = [name for name in dir() if not name.startswith("_")]
