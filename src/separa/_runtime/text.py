"""Text formatting for messages. The command's help imports this module, so it must stay light."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any
lazy from difflib import get_close_matches
lazy from opcode import opname

from separa._runtime.arguments import format_argument

# Control characters, line separators, bidirectional overrides, and undecodable bytes.
_CONTROL_CHARACTERS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DIGIT_RUN_PATTERN = re.compile(r"(\d{1,18})")


def format_count(number: int, noun: str) -> str:
    """Format a number with its noun, such as "1 row", "1,200 rows" or "3 classes"."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def format_quoted_list(items: Iterable[object], max_items: int = 6) -> str:
    """Format like ``format_list``, with strings quoted and truncated to 60 characters."""
    quoted = [repr(item[:60]) if isinstance(item, str) else item for item in items]
    return format_list(quoted, max_items)


def format_list(items: Iterable[object], max_items: int = 10) -> str:
    """Join the first ``max_items`` items with commas, and append the number omitted."""
    values = list(items)
    suffix = f" and {len(values) - max_items:,} more" if len(values) > max_items else ""
    return ", ".join(map(str, values[:max_items])) + suffix


def escape_control_characters(value: object) -> str:
    """Convert ``value`` to one line that is safe to show in a terminal, a plot or a report."""
    return _CONTROL_CHARACTERS.sub(
        lambda match: match[0].encode("unicode_escape").decode(), str(value)
    )


def argsort_naturally(names: Sequence[Any]) -> list[int]:
    """Return the indices that sort ``names`` in natural order: s2 before s10."""

    def get_sort_key(index: int) -> Any:
        if not isinstance(name := names[index], str):
            return [name]
        parts = _DIGIT_RUN_PATTERN.split(name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)]

    return sorted(range(len(names)), key=get_sort_key)


def format_percent(fraction: float) -> str:
    """Format a percentage to one decimal, or more where a fraction below 1 would round to 100%."""
    if math.isnan(fraction):
        return "–"
    fraction = round(fraction, 12)  # so that the order of summation does not affect the text
    n_decimals = math.ceil(-math.log10(1 - fraction)) - 2 if 0.999 < fraction < 1 else 1
    return f"{fraction:.{n_decimals}%}"


def format_percent_range(interval: tuple[float, float]) -> str:
    return f"{format_percent(interval[0])} to {interval[1]:.1%}"


# Each replacement, and its names in scikit-learn and in textbooks. A replacement is suggested only
# where its first word is valid, so one synonym can stand for a class and for an option value.
_NAME_SYNONYMS = {
    "CMeans": "KMeans MiniBatchKMeans",
    "FisherSelector": "SelectKBest FisherScore",
    "GaussianClassifier()": "LDAClassifier BayesClassifier GaussianNB NaiveBayes",
    'GaussianClassifier(boundary="quadratic")': "QDA QuadraticDiscriminantAnalysis",
    "HartCondenser": "CondensedNearestNeighbour CNN",
    "KLTransform": "KLT KarhunenLoeve",
    "KNNClassifier": "KNN KNeighborsClassifier KNearestNeighbors",
    "LDA to transform, or GaussianClassifier() to classify": "LinearDiscriminantAnalysis FLD",
    "NearestMeanClassifier": "NearestCentroid MinimumDistanceClassifier",
    "PCA": "PrincipalComponentAnalysis TruncatedSVD",
    "ParzenDensity": "KDE KernelDensity",
    "RBFNetworkClassifier": "RBF SVC SVM",
    'SubsetSelector(search="forward")': "SFS SequentialFeatureSelector",
    'SubsetSelector(search="backward")': "SBS RFE",
    'SubsetSelector(search="floating")': "SFFS",
    'SubsetSelector(search="branch_and_bound")': "BranchAndBound",
    "WilsonEditor": "EditedNearestNeighbours ENN",
    "evaluate": "cross_val_score cross_validate",
    "read_dataset": "read_csv",
    "save": "dump",
    "angle": "cosine",
    "backward": "sbs rfe",
    "branch_and_bound": "bb bnb",
    "branch-and-bound": "bb bnb",
    "cuda": "gpu",
    "euclidean": "l2",
    "floating": "sffs sbfs sfbs",
    "forward": "sfs",
    "gaussian": "lda rbf normal",
    "linear": "lda",
    "manhattan": "l1 cityblock",
    "nearest-mean": "NearestCentroid centroid",
    "parzen": "kde",
    "quadratic": "qda",
    "range": "minmax",
    "standard": "zscore",
}


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return " Did you mean ...?" with a synonym or a close spelling of ``name``, or ""."""
    if not isinstance(name, str):
        return ""
    key = _normalize_lookup_name(name)
    names_by_key = {_normalize_lookup_name(valid): valid for valid in valid_names}
    qda_synonym = {f"gaussian with {format_argument('boundary', 'quadratic')}": "qda"}
    candidates = {
        _normalize_lookup_name(synonym): replacement
        for replacement, synonyms in (qda_synonym | _NAME_SYNONYMS).items()
        if re.split(r"[( ]", replacement)[0] in names_by_key.values()
        for synonym in synonyms.split()
    } | names_by_key
    matches = get_close_matches(key, candidates, n=1, cutoff=0.7)
    matches = matches or [other for other in names_by_key if len(key) > 2 and other.startswith(key)]
    suggestions = " or ".join(candidates[match] for match in matches)
    return f" Did you mean {suggestions}?" if suggestions else ""


def create_name_error(name: str, public_names: Iterable[str], caller: FrameType) -> Exception:
    """Return the error for the unknown attribute ``name`` of the package."""
    suggestion = format_suggestion(name, public_names)
    # `from separa import X` discards the message of an AttributeError, and hasattr needs that type.
    is_import = opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
    if suggestion and is_import and f"separa.{name}" not in sys.modules:
        return ImportError(f"cannot import name {name!r} from 'separa'.{suggestion}", name="separa")
    # With `name` set and `obj` unset, the traceback adds no second suggestion.
    return AttributeError(f"module 'separa' has no attribute {name!r}.{suggestion}", name=name)


def _normalize_lookup_name(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())
