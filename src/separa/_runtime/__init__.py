"""Threads, progress, memory and text: services for every other package."""
