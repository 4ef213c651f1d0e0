"""The CPU, Dask and CUDA implementations of the engines' operations."""
