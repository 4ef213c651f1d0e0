"""Naive textbook versions of the methods. They share no code with separa."""
