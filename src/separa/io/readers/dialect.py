"""Detection of the separator, the quoting style and the decimal mark of delimited text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter

from separa._runtime.arguments import format_argument
from separa.io.limits import check_column_count
from separa.preprocessing.value_parsing import MISSING_TEXTS, detect_decimal_mark, is_number

NULL_TOKENS = [space + token for token in sorted(MISSING_TEXTS) for space in ("", " ")]
_CANDIDATE_SEPARATORS = ("\t", ";", ",", "|", " ")
_SEPARATORS_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_MAX_DECIMAL_SCAN_FIELDS = 2000
_DECIMAL_LITERAL_LINES = re.compile(r"(?:-?[0-9]++(?:[.,][0-9]++)?(?:\n|$))++")
_DECIMAL_COMMA_NUMBER = re.compile(r"-?\d+(?:,\d+)?")
_DOT_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+")
_PUNCTUATED_NUMBER_FIELD = re.compile(r'(?<![^;\n])[ "]*(-?\d[\d.,]*[.,]\d+)[ "]*(?![^;\n])')
_QUOTED_FIELD = re.compile(r'(?<![^\t;,| \n])"(?:[^"]|"")*+"(?![^\t;,| \n])')


def convert_single_quotes(text: str, separator: str) -> str:
    """Rewrite single-quoted fields, as OpenML and Weka write them, with double quotes."""
    if "'" not in text:
        return text
    boundary = r"[^ \t\n]" if separator == " " else rf"[^{re.escape(separator)}\n]"
    pattern = (
        rf"""(?<!{boundary}) *+(?:"(?:[^"]|"")*+"|'((?:[^'\\\n]|\\.|'')*+)' *?(?!{boundary}))"""
    )

    def convert_field(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        content = re.sub(r"""\\(['"\\%])|'(')""", r"\1\2", match[1])
        return '"' + content.replace('"', '""') + '"'

    has_opening_quote = text[0] == "'" or re.search(rf"'(?<=[{re.escape(separator)}\s]')", text)
    if not has_opening_quote:
        return text
    converted = re.sub(pattern, convert_field, text)
    # The apostrophes of two fields, as in 't Zand,4,5', would merge them and shorten the row.
    before, after = (
        _find_modal_width(split_rows(version.split("\n", 400)[:400], separator))
        for version in (text, converted)
    )
    return text if before[0] > 1 and (after[0] < 2 or after[1] < before[1]) else converted


def has_only_decimal_literals(fields: Iterable[str]) -> bool:
    """Return whether all fields are decimal literals. Faster than ``is_number`` on each."""
    return bool(_DECIMAL_LITERAL_LINES.fullmatch("\n".join(fields)))


def split_rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Yield each row's stripped fields. The separator " " matches any run of whitespace."""
    if separator == " ":
        lines = (_normalize_line_whitespace(line) for line in lines)
    try:
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            yield [field.strip() for field in row]
    except csv.Error as error:
        raise ValueError(f"The file is not a table, or has an unclosed quote: {error}.") from error


def find_separator(text: str, requested: str | None) -> str:
    """Return the ``requested`` separator, or else detect one in ``text``.

    The best separator gives the most rows of equal length. Ties go to the one that yields the
    largest fraction of numeric fields.
    """
    lines = text.split("\n", 400)[:400]
    if any(line.count('"') % 2 for line in lines):  # multiline fields
        lines = _QUOTED_FIELD.sub(lambda m: m[0].replace("\n", " "), "\n".join(lines)).split("\n")
    lines = [line for line in lines if line.strip(' \t;,|"')]
    lines = [line for line in lines if not line.startswith("# ")] or lines
    tab_lines = [line for line in lines[:3] + lines[-20:] if "\t" in line]
    header, lines = "".join(lines[:1]), lines[len(lines) // 2 :][-20:]
    check_column_count(max((line.count(mark) for line in lines for mark in "\t;,|"), default=0))
    if requested is not None:
        separator = _SEPARATORS_BY_NAME.get(requested.lower(), requested)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
            parameter = format_argument("separator")
            raise ValueError(f"{parameter} must be one character, tab or space; got {requested!r}.")
        return separator
    if not re.search("[\t;,|]", header) and all(map(_DECIMAL_COMMA_NUMBER.fullmatch, lines)):
        return ";"  # a single column with decimal commas

    sample = "\n".join(lines)
    # Where only tabs split the lines evenly, the space in "type 1" is part of the field.
    has_spaced_fields = len({line.count("\t") for line in tab_lines}) == 1 and (
        len(tab_lines) > len(lines) and len({len(line.split()) for line in tab_lines}) > 1
    )

    def score_separator(separator: str) -> tuple[float, float]:
        is_present = " " in sample or tab_lines if separator == " " else separator in sample
        if not is_present or (separator == " " and has_spaced_fields):
            return 0, 0
        try:
            converted = convert_single_quotes(sample, separator).split("\n")
            rows = [row for row in split_rows(converted, separator) if any(row)]
        except ValueError:
            return 0, 0
        width, n_regular = _find_modal_width(rows)
        if width < 2:
            return 0, 0
        fields = [field for row in rows for field in row[:20] if field]
        score = sum(map(is_number, fields))
        if separator == " ":  # "lot 1,lot 2" leaves a number too
            score -= sum(not is_number(field) for field in fields if re.search("[;,|]", field))
        return min(0.6, n_regular / len(rows)), score / len(fields)

    return max(
        _CANDIDATE_SEPARATORS, key=lambda separator: (*score_separator(separator), separator != " ")
    )


def find_decimal_mark(
    rows: list[list[str]], separator: str, expected: str | None = None
) -> str | None:
    """Return the decimal mark of the numbers in ``rows``, or None if it is undetermined."""
    sample = list(zip(*rows[-50:], strict=True))[:100]
    fields = [field for column in sample for field in column if not field.isdecimal()]
    field_sample = fields[:: 1 + len(fields) // 200]
    if mark := detect_decimal_mark(field_sample) or detect_decimal_mark(fields):
        return mark
    if separator == ",":
        return "." if expected == "." else None
    # Semicolons come from locales that write 1.234,5.
    if separator != ";" and expected != ",":
        return None
    if any("," in field and is_number(field) for field in fields):
        return ","
    if separator != ";":
        _check_no_dot_grouping(fields)
    return None


def scan_decimal_mark(text: str, expected: str | None) -> str | None:
    """Return the decimal mark of the numbers in semicolon-separated text, or None.

    Raise ValueError if it is undetermined and a value, such as 1.250, depends on it.
    """
    if "." not in text and "," not in text:
        return None
    matches = islice(_PUNCTUATED_NUMBER_FIELD.finditer(text), _MAX_DECIMAL_SCAN_FIELDS)
    fields = [match[1] for match in matches]
    if mark := detect_decimal_mark(fields):
        return mark
    if any("," in field and is_number(field) for field in fields):
        return ","
    if expected != ".":
        _check_no_dot_grouping(fields)
    return None


def check_ambiguous_decimal_mark(blocks: Iterator[str], expected: str | None) -> Iterator[str]:
    """Yield semicolon-separated blocks whose predecessors showed no decimal mark, checking each."""
    for block in blocks:
        mark = scan_decimal_mark(block, expected)
        if mark == ",":
            _check_no_dot_grouping(match[1] for match in _PUNCTUATED_NUMBER_FIELD.finditer(block))
        yield block
        if mark == ".":
            yield from blocks


def _find_modal_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Return the most common number of fields per row, and how many rows have it."""
    return max(Counter(map(len, rows)).items(), key=itemgetter(1), default=(0, 0))


def _check_no_dot_grouping(fields: Iterable[str]) -> None:
    if number := next(filter(_DOT_GROUPED_NUMBER.fullmatch, fields), None):
        choices = " or ".join(format_argument("decimal", mark) for mark in ".,")
        raise ValueError(
            f"{number!r} may have a decimal point or a thousands separator. Pass {choices}"
        )


def _normalize_line_whitespace(line: str) -> str:
    """Replace tabs with spaces, and join a comment marker to its first word."""
    line = line.replace("\t", " ").strip()
    return re.sub(r'^# +([^\s"]+)', r'"# \1"', line) + "\n"
