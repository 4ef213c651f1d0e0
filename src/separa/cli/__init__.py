"""The ``separa`` command: a module for each subcommand, the shared options, and output."""
