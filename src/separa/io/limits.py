"""Size limits for data files. A small file can declare a very large table or image."""

from separa._runtime.memory import check_memory_available

MAX_TABLE_VALUES = 2 * 10**9
MAX_TABLE_COLUMNS = 10**6
MAX_LINE_LENGTH = 2**25
MAX_SHEET_CELLS = 10**8
MAX_IMAGE_PIXELS = 150 * 10**6
MAX_UNCOMPRESSED_BYTES = 2**35
# An image or a sheet is decompressed into memory in full.
MAX_MEMBER_BYTES = 2**30
# A stream declares no size, so its compression ratio is limited. Tables have ratios of 3 to 50.
MAX_COMPRESSION_RATIO, MIN_RATIO_CHECK_BYTES = 200, 2**26


def check_limit(value: float, limit: int, quantity: str, hint: str) -> None:
    """Raise ValueError, naming ``quantity`` and ending in ``hint``, if ``value > limit``."""
    if value > limit:
        raise ValueError(f"{quantity} is {value:,.0f}, above the limit of {limit:,}. {hint}")


def check_compression_ratio(uncompressed_bytes: int, compressed_bytes: int) -> None:
    """Raise ValueError if a large stream expands by more than ``MAX_COMPRESSION_RATIO``."""
    if uncompressed_bytes > MIN_RATIO_CHECK_BYTES:
        ratio = uncompressed_bytes / max(1, compressed_bytes)
        check_limit(ratio, MAX_COMPRESSION_RATIO, "The compression ratio", "Decompress it first.")


def check_column_count(n_columns: int) -> None:
    """Raise ValueError if ``n_columns`` exceeds ``MAX_TABLE_COLUMNS``."""
    check_limit(n_columns, MAX_TABLE_COLUMNS, "The number of columns", "Use fewer columns.")


def check_table_size(n_rows: float, n_columns: int, bytes_per_value: int = 16) -> None:
    """Raise if a table is too large to load. The default allows for one temporary copy."""
    check_column_count(n_columns)
    hint = "Use a sample of the rows."
    check_limit(n_rows * n_columns, MAX_TABLE_VALUES, "The number of values", hint)
    operation = f"Reading {n_rows:,.0f} rows of {n_columns:,} columns"
    check_memory_available(n_rows * n_columns * bytes_per_value, operation, hint)
