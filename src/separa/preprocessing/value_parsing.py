"""Parsing of a column's values as missing values, numbers in any common notation, or categories.

A numeric column may also hold bounds (``<0.1``) and tokens: detection limits (``<LOD``) and words
(``n.d.``, ``none``). A column is a pandas Series; its name and index locate an invalid value.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import BoolArray, FloatArray, IntArray

# These are tokens at their first occurrence. Any other word must recur, as a typo does not.
_STANDARD_WORD_TOKENS = frozenset(
    {"nd", "bdl", "bld", "blq", "bql", "lod", "loq", "notdetected", "none", "undetermined"}
    | {"nn", "未检出", "未検出", "不検出"}
)
# qPCR software writes this for a cycle threshold beyond the last cycle.
_ABOVE_RANGE_TOKEN = "undetermined"
# <0.1 and <LOD, and a bound with a comment: <0.1 (LOD), ND (<0.1).
_LIMIT_PATTERN = re.compile(r"([<>≤≥⩽⩾＜＞])=?\s*(.*?)(?:\s*\(\D+\))?")
_PARENTHESIZED_LIMIT_PATTERN = re.compile(r"[^\d(]+\(([<>≤≥])=?\s*([\d.,]+)\)")
_DIGIT_LOOKALIKES = "lIoO"
_MAX_TOKEN_LENGTH = 40

_BOOLEAN_PAIRS = (
    *("true/false", "t/f", "yes/no", "y/n", "on/off", "1/0", "wahr/falsch", "ja/nein", "vrai/faux"),
    *("oui/non", "verdadero/falso", "sí/no", "si/no", "sim/não", "да/нет", "是/否"),
    *("j/n", "ja/nee", "ja/nej", "tak/nie", "sì/no", "vero/falso", "истина/ложь", "はい/いいえ"),
)
_BOOLEAN_WORDS = {
    word: index == 0 for pair in _BOOLEAN_PAIRS for index, word in enumerate(pair.split("/"))
}


def parse_boolean(text: str) -> bool | None:
    """Return the boolean that ``text`` denotes, or None."""
    return _BOOLEAN_WORDS.get(text.casefold())


def split_bound(text: str) -> tuple[str, str]:
    """Return "<", ">" or "", and the text after that operator."""
    if text[:1].isdigit():
        return "", text
    if match := _LIMIT_PATTERN.fullmatch(text) or _PARENTHESIZED_LIMIT_PATTERN.fullmatch(text):
        return "<" if match[1] in "<≤⩽＜" else ">", match[2]
    return "", text


def normalize_token(text: str) -> str | None:
    """Return the key that all spellings of a token share, or None if ``text`` cannot be one.

    A bound with a numeric limit, such as ``<0.1``, is a number and has no key.
    """
    operator, word = split_bound(text)
    if len(text) > _MAX_TOKEN_LENGTH or (operator and word and not word[0].isalpha()):
        return None
    if not operator and (any(map(str.isdigit, word)) or not word.strip(_DIGIT_LOOKALIKES)):
        return None
    letters = filter(str.isalpha, unicodedata.normalize("NFKC", word).casefold())
    return operator + "".join(letters) or None


def is_word_token(token: str) -> bool:
    """Return whether the token is a word, and not a detection limit such as ``<LOD``."""
    return not token.startswith(("<", ">"))


def is_standard_token(token: str | None) -> bool:
    """Return whether a single occurrence of the token is enough to accept it."""
    return token is not None and (token in _STANDARD_WORD_TOKENS or not is_word_token(token))


def compute_bound_value(operator: str, limit: float) -> float:
    """Return the number for ``<limit`` or ``>limit``: by convention, half a detection limit."""
    if operator == "<" and limit > 0:
        return limit / 2
    margin = abs(limit) / 10 or 1
    return limit - margin if operator == "<" else limit + margin


def compute_token_value(token: str, minimum: float, maximum: float) -> float:
    """Return the number for a token, outside the measured values from minimum to maximum."""
    width = maximum - minimum
    margin = width / 4 or abs(minimum) / 4 or 1
    # One ulp off a round number, so that no later measurement is equal to it.
    if token.startswith(">") or token == _ABOVE_RANGE_TOKEN:
        return float(np.nextafter(maximum + margin, np.inf))
    if token.startswith("<") and minimum > 0:
        return minimum / 2
    return 0.0 if 0 < minimum <= 2 * width else float(np.nextafter(minimum - margin, -np.inf))


MISSING_TEXTS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
)
# Among numbers these are missing values too; among words they may be categories.
_MISSING_NUMBER_TEXTS = {text.lower() for text in MISSING_TEXTS}
_MISSING_NUMBER_TEXTS |= {"-", "--", "–", "—", ".", "none", "missing", "n.a.", "\\n"}
# Spreadsheet errors in any language (#DIV/0!, #NAME?, #NV), and NaN as C libraries print it.
_ERROR_VALUE_PATTERN = re.compile(
    r"#[^\W\d][\w/.¡¿ ]*[!?]|#[¡¿].+|#n[/.]?[a-z]|#н/д|#{3,}|#getting_data|err:\d{3}"
    r"|[+-]?[qs]?nan(?:\(\w*\))?|[+-]?1\.#(?:ind|[qs]nan)0*"
)
_MAX_WORD_TOKENS = 5
_MAX_CATEGORY_LEVELS = 12
_MAX_NUMBER_LENGTH = 64

_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?|[+-]?inf(?:inity)?"
    )
    for mark, groups in {".": ",' ", ",": ".' "}.items()
}
_SEPARATOR_TRANSLATIONS = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_FORTRAN_EXPONENT_PATTERN = re.compile(r"(?<=\d)d(?=[+-]\d)")
_SIMPLE_DECIMAL_PATTERN = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?")
_CURRENCY_SIGNS = "$£¥฿" + "".join(map(chr, range(0x20A0, 0x20C1)))  # Unicode's Currency Symbols
_SIGNED_CURRENCY_PATTERN = re.compile(rf"^([+-]) ?[{_CURRENCY_SIGNS}] ?")
_UNIT_SIGNS = _CURRENCY_SIGNS + "% "
# The apostrophe that keeps a spreadsheet from evaluating text, as in separa's own CSV output.
_FORMULA_ESCAPE_PATTERN = re.compile(r"'(?='*\s*[-+=@＝＋－＠])(?!.*'$)")
_WORD_SEPARATOR_PATTERN = re.compile(r"_|[-.](?<=[a-z].)(?=[a-z])")
_REDUNDANT_SUFFIX_PATTERN = re.compile(r"\.(?<=\d\.)0+$|\.(?<=\w\.)$")
_NUMBER_WITH_UNIT_PATTERN = re.compile(
    r"[<>~≈≤≥]?\s?[+-]?\d+(?:[.,]\d+)?\s?(?:[^\d\s.,][^\d\s]{0,7}[23]?)?"
)


def convert_to_string(value: Any) -> str:
    """Convert a value to text without surrounding spaces. An integer has no decimal point."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.replace("\0", "").strip())
        is_escaped = text[:1] == "'" and _FORMULA_ESCAPE_PATTERN.match(text)
        return text[1:].lstrip() if is_escaped else text
    if isinstance(value, bytes):
        return convert_to_string(value.decode())
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return str(value)


def normalize_text(text: str) -> str:
    """Normalize the case, character width, word separators and final period of a name."""
    if len(text) > 2 and text[0] == text[-1] == "'":  # older models stored these quotes
        text = text[1:-1]
    words = _WORD_SEPARATOR_PATTERN.sub(" ", unicodedata.normalize("NFKC", text).casefold()).split()
    return _REDUNDANT_SUFFIX_PATTERN.sub("", " ".join(words))


def factorize_texts(column: pd.Series) -> tuple[list[str], IntArray]:
    """Return the column's distinct texts, and each value's index in them. A null is ""."""
    if isinstance(array := column.array, pd.Categorical):
        codes, used = pd.factorize(array.codes)
        values = [*array.categories.tolist(), ""]
        texts = [convert_to_string(values[code]) for code in used]
    else:
        codes, values = array.factorize()
        texts = list(map(convert_to_string, np.asarray(values, dtype=object)))
        texts += [""] if -1 in codes else []
    indices: dict[str, int] = {}
    merged = np.array([indices.setdefault(text, len(indices)) for text in texts], np.intp)
    return list(indices), merged[codes]


def is_missing_number(text: str) -> bool:
    """Return whether the text denotes a missing value in a numeric column."""
    if text[-1:].isdigit() and "#" not in text and ":" not in text:
        return False
    lowercase = text.lower()
    return lowercase in _MISSING_NUMBER_TEXTS or bool(_ERROR_VALUE_PATTERN.fullmatch(lowercase))


def is_number(text: str) -> bool:
    """Return whether the text is a number under either decimal mark."""
    if _SIMPLE_DECIMAL_PATTERN.fullmatch(text):
        return True
    normalized = _normalize_number_text(text)
    return any(pattern.fullmatch(normalized) for pattern in _NUMBER_PATTERNS.values())


def is_number_like(text: str) -> bool:
    """Return whether the text is a number, perhaps with a unit, a bound or a standard token."""
    if _NUMBER_WITH_UNIT_PATTERN.fullmatch(text) or is_number(text) or split_bound(text)[0]:
        return True
    return not is_missing_number(text) and is_standard_token(normalize_token(text))


def get_token(text: str) -> str | None:
    """Return the text's token key, or None for a number, a missing value or a malformed number."""
    if text[:1].isdigit() or (token := normalize_token(text)) is None:
        return None
    if is_standard_token(token):
        return token
    return None if is_missing_number(text) or is_number(text) else token


def find_recurring_words(columns: Iterable[pd.Series]) -> set[str]:
    """Return the tokens that occur more than once among the text of numeric columns."""
    counts: Counter[str] = Counter()
    for column in columns:
        if column.dtype.kind == "O":
            texts, codes = factorize_texts(column)
            for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
                if token := get_token(text):
                    counts[token] += count
    return {token for token, count in counts.items() if count > 1}


def detect_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the mark that most texts require, or None if they are ambiguous, as 1,234 is."""
    votes = 0
    for normalized in map(_normalize_number_text, texts):
        votes += bool(_NUMBER_PATTERNS["."].fullmatch(normalized))
        votes -= bool(_NUMBER_PATTERNS[","].fullmatch(normalized))
    return "." if votes > 0 else "," if votes < 0 else None


def is_numeric_column(column: pd.Series) -> bool:
    """Return whether a column holds numbers, apart from typos, and not categories."""
    if column.dtype.kind in "iufcm":
        return True
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    texts, codes = factorize_texts(column)
    counts = dict(zip(texts, np.bincount(codes).tolist(), strict=True))
    present = {text: count for text, count in counts.items() if not is_missing_number(text)}
    unparsable = {text: count for text, count in present.items() if not is_number(text)}
    if unparsable and len(unparsable) < len(present):
        unparsable = _exclude_tokens(unparsable, present.keys() - unparsable)
    if not unparsable:
        return True
    value_count, error_count = sum(present.values()), sum(unparsable.values())
    word_count = sum(not _NUMBER_WITH_UNIT_PATTERN.fullmatch(text) for text in unparsable)
    if len(present) - word_count > min(_MAX_CATEGORY_LEVELS, max(3, value_count / 2)):
        # Many words among integers are codes, such as 113 and B12.
        non_integer_count = sum(not text.isdecimal() for text in present.keys() - unparsable)
        has_few_words = word_count <= max(_MAX_CATEGORY_LEVELS, value_count / 10)
        return non_integer_count > _MAX_CATEGORY_LEVELS or has_few_words
    # Among a few levels, "5more" beside 2, 3 and 4 recurs, and a typo does not.
    max_errors = (0.1 if len(present) - len(unparsable) > 5 else 0.02) * value_count
    return error_count < value_count / 2 and error_count <= max(len(unparsable), max_errors)


def _exclude_tokens(non_numbers: dict[str, int], numbers: set[str]) -> dict[str, int]:
    """Return the counts of the texts that are neither bounds nor tokens."""
    keys = {text: get_token(text) for text in non_numbers}
    word_counts: Counter[str] = Counter()
    for text, token in keys.items():
        if token and not is_standard_token(token):
            word_counts[token] += non_numbers[text]
    words = {token for token, count in word_counts.items() if count > 1}
    # Several words beside a few integers, or any beside two, are categories like the integers.
    has_measurements = len(numbers) > _MAX_CATEGORY_LEVELS or not all(map(str.isdecimal, numbers))
    min_numbers, max_words = (2, _MAX_WORD_TOKENS) if has_measurements else (3, 1)
    if len(numbers) < min_numbers or len(words) > max_words:
        words = set()
    return {
        text: non_numbers[text]
        for text, token in keys.items()
        if not (token in words or is_standard_token(token)) and not is_number(split_bound(text)[1])
    }


@dataclass(frozen=True)
class ParsedNumbers:
    """A parsed column. ``values`` has NaN for missing values and in each token's ``token_rows``.

    ``separa.preprocessing.notation.Notation`` describes the other attributes.
    """

    values: FloatArray
    token_rows: dict[str, IntArray] = field(default_factory=dict)
    decimal: str | None = None
    percent_divisor: int = 0
    is_grouped: bool = False
    bound_values: list[float] = field(default_factory=list)


def convert_to_numbers(column: pd.Series, decimal: str | None = None) -> FloatArray:
    """Return the column as float64, with NaN for missing values and numbers for tokens."""
    words = find_recurring_words([column])
    return substitute_tokens(parse_numbers(column, decimal, words), {})[0]


def parse_numbers(
    column: pd.Series, decimal: str | None, words: Collection[str], default_mark: str | None = None
) -> ParsedNumbers:
    """Parse numbers, missing values, bounds, standard tokens and ``words``. Raise for other text.

    ``default_mark`` applies if neither ``decimal`` nor the column itself gives the mark.
    """
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: column {column.name!r}.")
    if column.dtype.kind == "m":
        return ParsedNumbers(column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan))
    if column.dtype.kind in "biuf":
        return ParsedNumbers(column.to_numpy(np.float64, na_value=np.nan))
    texts, codes = factorize_texts(column)
    bounds = list(map(split_bound, texts))
    decimal = decimal or detect_decimal_mark(number for _, number in bounds)
    mark = decimal or default_mark or "."
    other_mark = "," if mark == "." else "."
    # As in a spreadsheet, 12% is 0.12, unless the header says that the unit is percent.
    divisor = 1 if re.search("%|percent|pct", str(column.name).lower()) else 100
    values = np.full(len(texts), np.nan)
    token_codes: dict[str, list[int]] = {}
    is_percentage, is_grouped = np.zeros(len(texts), bool), False
    for index, (text, (operator, number)) in enumerate(zip(texts, bounds, strict=True)):
        if mark == "." and _SIMPLE_DECIMAL_PATTERN.fullmatch(text):
            values[index] = float(text)
            continue
        normalized = _normalize_number_text(number)
        is_ambiguous = "," in normalized and not (decimal or default_mark)
        if is_ambiguous or not _NUMBER_PATTERNS[mark].fullmatch(normalized):
            if (token := get_token(text)) and (token in words or is_standard_token(token)):
                token_codes.setdefault(token, []).append(index)
            elif not is_missing_number(text):
                raise _make_parse_error(column, np.flatnonzero(codes == index)[0], text)
            continue
        is_grouped = is_grouped or other_mark in normalized
        value = float(normalized.translate(_SEPARATOR_TRANSLATIONS[mark]))
        value = compute_bound_value(operator, value) if operator else value
        values[index], is_percentage[index] = value, "%" in text or "％" in text
    is_grouped = is_grouped and all(
        _NUMBER_PATTERNS[other_mark].fullmatch(_normalize_number_text(bounds[index][1]))
        for index in np.flatnonzero(~np.isnan(values))
    )
    divisor = _scale_percentages(values, is_percentage, divisor) if is_percentage.any() else 0
    return ParsedNumbers(
        values[codes],
        {token: np.flatnonzero(np.isin(codes, ids)) for token, ids in token_codes.items()},
        decimal or (mark if mark == "," else None),
        divisor,
        is_grouped,
        values[[bool(operator) for operator, _ in bounds] & np.isfinite(values)].tolist(),
    )


def _scale_percentages(values: FloatArray, is_percentage: BoolArray, divisor: int) -> int:
    """Put the values on one scale, in place. Return ``divisor``, or 0 if most have no % sign.

    Where only some have the sign, the magnitudes show whether 12 beside 55% is 12% or a fraction.
    """
    is_nonzero = np.abs(values) > 0
    with_sign = np.abs(values[is_nonzero & is_percentage])
    without_sign = np.abs(values[is_nonzero & ~is_percentage])
    no_sign_divisor = divisor
    if len(with_sign) and len(without_sign):
        median = np.median(with_sign)
        is_in_range = without_sign.min() <= median <= without_sign.max()
        is_outlier = 4 * len(with_sign) < len(without_sign) and not is_in_range
        if np.median(without_sign) <= median / 10:
            no_sign_divisor = 100
        elif not is_outlier:
            no_sign_divisor = 1
    if 2 * is_percentage.sum() <= np.count_nonzero(~np.isnan(values)):
        values[is_percentage] /= no_sign_divisor
        return 0
    values[is_percentage] /= divisor
    values[~is_percentage] /= divisor / no_sign_divisor
    return divisor


def substitute_tokens(
    parsed: ParsedNumbers, known_values: Mapping[str, float]
) -> tuple[FloatArray, dict[str, float]]:
    """Return the values with a distinct number for each token, and those numbers."""
    values, token_values = parsed.values, {}
    if parsed.token_rows:
        values, measured = values.copy(), values[np.isfinite(values)]
        limits = (measured.min(), measured.max()) if len(measured) else (1, 1)
        for token, rows in sorted(parsed.token_rows.items()):
            value = known_values.get(token, compute_token_value(token, *limits))
            while (values == value).any() and np.isfinite(value):
                value -= max(abs(value), 1e-3) * 1e-12
            values[rows] = token_values[token] = float(value)
    return values, token_values


def convert_to_categorical(column: pd.Series, *, is_declared: bool = False) -> pd.Categorical:
    """Return the result of ``encode_categories`` as a pandas Categorical."""
    categories, codes = encode_categories(column, is_declared=is_declared)
    return pd.Categorical.from_codes(codes, pd.Index(categories, dtype=object), validate=False)


def encode_categories(
    column: pd.Series, *, is_declared: bool = False
) -> tuple[list[str], IntArray]:
    """Return the sorted categories, and each value's index in them: -1 if it is missing.

    Rare spelling variants are merged, and texts such as "?" are missing, unless ``is_declared``.
    """
    texts, codes = factorize_texts(column)
    if not is_declared:
        variants = find_label_variants(texts, np.bincount(codes))
        texts = ["" if text in MISSING_TEXTS else variants.get(text, text) for text in texts]
    indices = {text: index for index, text in enumerate(sorted(set(texts) - {""}))}
    return list(indices), np.array([indices.get(text, -1) for text in texts], np.intp)[codes]


def find_label_variants(texts: list[str], counts: IntArray) -> dict[str, str]:
    """Map each rare variant, such as one "Setosa" among many "setosa", to the frequent spelling.

    Spellings that are both frequent stay distinct, as do letters and genotypes (a and A, aa, Aa).
    """
    most_frequent: dict[str, int] = {}
    variants = {}
    for index in np.argsort(-counts, kind="stable").tolist():
        key = normalize_text(texts[index])
        canonical = most_frequent.setdefault(key, index)
        is_rare = counts[index] <= max(1, counts[canonical] / 10) and counts[canonical] > 2
        if is_rare and not (key.isalpha() and len(set(key)) == 1):
            variants[texts[index]] = texts[canonical]
    return variants


def check_no_infinity(numbers: FloatArray, row_labels: Any, names: Any) -> None:
    """Raise ValueError for the first infinite element of a matrix with these labels."""
    if np.isinf(numbers).any():
        row, column = np.argwhere(np.isinf(numbers))[0]
        raise ValueError(
            f"Row {row_labels[row]}, column {names[column]!r} holds infinity. "
            "Replace it with a finite number, or leave the field empty to have it imputed."
        )


def _normalize_number_text(text: str) -> str:
    if len(text) > _MAX_NUMBER_LENGTH:
        return ""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    if text[:1] + text[-1:] == "()":  # accounting notation for a negative number
        return "-" + _normalize_number_text(text[1:-1])
    normalized = text.lower().strip(_UNIT_SIGNS)
    if normalized[:1] in "+-":
        normalized = _SIGNED_CURRENCY_PATTERN.sub(r"\1", normalized)
    may_be_fortran = "d" in normalized and "." in normalized
    return _FORTRAN_EXPONENT_PATTERN.sub("e", normalized) if may_be_fortran else normalized


def format_decimal_hint() -> str:
    """Return the hint that ends a message about an ambiguous decimal mark."""
    point, comma = (format_argument("decimal", mark) for mark in ".,")
    return f"read the file with {point} or {comma}"


def _make_parse_error(column: pd.Series, row_index: int, text: str) -> ValueError:
    location = f"Row {column.index[row_index]}, column {column.name!r}: {text[:60]!r}"
    if is_number(text):
        return ValueError(
            f"{location} has a mark that may be a decimal mark or a thousands separator, or is "
            f"inconsistent with the other numbers. Correct it, or {format_decimal_hint()}"
        )
    hint = "Remove the unit or sign" if _NUMBER_WITH_UNIT_PATTERN.fullmatch(text) else "Correct it"
    categorical, ignore = (format_argument(name, column.name) for name in ("categorical", "ignore"))
    return ValueError(
        f"{location} is not a number. {hint}, or leave the field empty. If it denotes a missing "
        f"value, read the file with {format_argument('missing', text[:60])}. If the column holds "
        f"no measurements, read the training file with {categorical} or {ignore}."
    )
