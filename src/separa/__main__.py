"""The entry point of ``python -m separa``."""

from separa.cli.main import main

if __name__ == "__main__":
    main()
