"""Speed, memory and accuracy against baseline libraries. Run as `python -m benchmarks.NAME`."""
