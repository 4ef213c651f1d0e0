"""Imputation and one-hot encoding of a table with missing values and categories."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from separa._base.column_names import align_column_names, match_numeric_names, record_column_names
from separa._base.constraints import (
    ARRAY,
    BOOLEAN,
    check_parameters,
    fitted,
    get_fitted_specs,
    parameter,
)
from separa._base.dispatch import reject_dask
from separa._base.display import describe_columns
from separa._base.estimator import Estimator, estimator
from separa._base.validation import get_input_names, is_all_finite
from separa._runtime.arrays import BoolArray, FloatArray, IntArray, LabelArray
from separa._runtime.text import format_quoted_list
from separa._runtime.threads import map_threads, split_range
from separa.preprocessing.column_encoding import (
    MAX_CATEGORIES,
    CategoryEncoder,
    NumberConverter,
    warn_empty_columns,
)
from separa.preprocessing.identifiers import find_identifiers
from separa.preprocessing.notation import (
    DEFAULT_NOTATION,
    Notation,
    convert_to_frame,
    convert_to_matrix,
    find_missing_codes,
    get_notations,
    get_numeric_mask,
    has_code_digits,
    mask_missing_tokens,
    parse_new_column,
    parse_number_columns,
    take_columns,
)
from separa.preprocessing.ranges import ACTIVE_SESSION, TrainingRanges, compute_log_statistics
from separa.preprocessing.value_parsing import (
    check_no_infinity,
    encode_categories,
    is_numeric_column,
    is_word_token,
)


@estimator
class TableEncoder(TransformerMixin, Estimator):
    """Encoder that imputes missing values, one-hot encodes categories and drops identifiers.

    The row numbers and identifiers of a data frame are dropped, and its columns are matched by
    name. The columns of an array are matched by position.

    Parameters
    ----------
    keep : list of column names, default=()
        Columns to use as features even if they look like identifiers.
    check_range : bool, default=True
        Whether ``transform`` raises ValueError for a column that lies mostly far outside its
        training range, as one in other units does. It can be changed after ``fit``.

    Attributes
    ----------
    sources_ : ndarray of shape (n_outputs,)
        The index of the input column that each output comes from.
    dropped_ : ndarray of shape (n_dropped,)
        The indices of the dropped input columns: identifiers, and columns without any value.
    is_categorical_ : ndarray of shape (n_features_in_,)
        Whether each input column is categorical.
    medians_ : ndarray of shape (n_features_in_,)
        The training median of each numeric column; zero for the other columns.
    categories_, category_sources_, category_shares_ : ndarray of shape (n_categories,)
        Every category as text, its input column, and its relative frequency among that column's
        non-missing values.
    ranges_ : ndarray of shape (n_features_in_, 2)
        The minimum and maximum of each numeric column. This and the following attributes, down to
        ``missing_tokens_``, are None in a model from a file of format 1.
    value_counts_ : ndarray of shape (n_features_in_,)
        The number of measured values in each numeric column.
    log_statistics_ : ndarray of shape (n_features_in_, 3)
        The minimum and maximum class mean of each column's log magnitudes, and their standard
        deviation within classes. Zero without ``y``.
    decimal_marks_ : ndarray of shape (n_features_in_,)
        The decimal mark of each column that was parsed from text, or "".
    percent_divisors_ : ndarray of shape (n_features_in_,)
        The divisor of each column's percentages, 100 or 1; 0 for a column without percentages.
    tokens_, token_sources_, token_values_ : ndarray of shape (n_tokens,)
        Every token in normalized form, its input column, and the number that represents it.
    missing_codes_ : ndarray of shape (n_missing_codes,)
        The detected missing-value codes.
    missing_tokens_ : ndarray of shape (n_missing_tokens,)
        The tokens from ``read_dataset(missing=...)``.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The input column names. Defined only if X has column names.

    See Also
    --------
    read_dataset : Read a file into a table that this encoder accepts.
    Recognizer : Automatic model search, which applies this encoder itself.

    Notes
    -----
    A missing value in a numeric column is imputed with the training median. A categorical column
    becomes one indicator column for each of its 100 most frequent categories (a single one if
    there are two). A missing value or an unseen category is encoded as the categories' training
    frequencies, and so favors none of them.

    A token among numbers (``<LOD``, ``n.d.``) becomes a number outside the measured values, and a
    word token also gets an indicator column. A code such as -999 is a missing value. New rows are
    converted to each column's training notation: percentages, the decimal mark and the spelling
    of booleans.

    Examples
    --------
    >>> import pandas as pd
    >>> from separa import TableEncoder
    >>> X = pd.DataFrame({"size": [1.0, None, 4.0], "color": ["red", "blue", "red"]})
    >>> encoder = TableEncoder().fit(X)
    >>> encoder.get_feature_names_out().tolist()
    ['size', 'color=red']
    >>> encoder.transform(X).tolist()
    [[1.0, 1.0], [2.5, 0.0], [4.0, 1.0]]
    """

    _: KW_ONLY
    keep: Sequence[Any] = parameter((), ARRAY)
    check_range: bool = parameter(True, BOOLEAN)

    dropped_: IntArray = fitted("int", "dropped", indexes="d")
    is_categorical_: BoolArray = fitted("bool", "d")
    medians_: FloatArray = fitted("float", "d")
    categories_: LabelArray = fitted("text", "categories")
    category_sources_: IntArray = fitted("int", "categories", indexes="d")
    category_shares_: FloatArray = fitted("float", "categories")
    ranges_: FloatArray = fitted("float", "d", 2, optional=True)
    value_counts_: IntArray = fitted("int", "d", optional=True)
    log_statistics_: FloatArray = fitted("float", "d", 3, optional=True)
    decimal_marks_: LabelArray = fitted("text", "d", optional=True)
    percent_divisors_: IntArray = fitted("int", "d", optional=True)
    tokens_: LabelArray = fitted("text", "tokens", optional=True)
    token_sources_: IntArray = fitted("int", "tokens", indexes="d", optional=True)
    token_values_: FloatArray = fitted("float", "tokens", optional=True)
    missing_codes_: FloatArray = fitted("float", "missing_codes", optional=True)
    missing_tokens_: LabelArray = fitted("text", "missing_tokens", optional=True)

    @property
    def sources_(self) -> IntArray:
        """The index of the input column that each output comes from, of shape (n_outputs,)."""
        return self._sources

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Learn each column's type, and its median and range or its categories.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The training table. It may hold text and missing values.
        y : array-like of shape (n_samples,), default=None
            Class labels. They enable the detection of subject identifiers and recodings of the
            target, and make the range check more sensitive.

        Returns
        -------
        self : TableEncoder
            The fitted encoder.

        Raises
        ------
        ValueError
            If a numeric column holds infinity or an unparsable value, or no column remains.
        """
        check_parameters(self)
        frame = convert_to_frame(X)
        validated = record_column_names(self, frame if hasattr(X, "columns") else frame.to_numpy())
        if hasattr(validated, "columns"):
            self._check_column_names(validated, reset=True)
        else:
            validate_data(self, validated, skip_check_array=True)
        if unknown := [name for name in self.keep if name not in frame.columns]:
            raise ValueError(f"Expected keep to hold column names of X, got {unknown[0]!r}.")
        self.missing_tokens_ = np.array(frame.attrs.get("missing", ()), dtype=object)
        frame = mask_missing_tokens(frame, self.missing_tokens_.tolist())
        # An identifier need not parse, so errors wait until the used columns are known.
        if not (is_numeric := get_numeric_mask(frame)).all():
            parsed = parse_number_columns(frame, skip_invalid=True)
            frame, is_numeric = parsed, is_numeric if parsed is frame else get_numeric_mask(parsed)
        identifiers = find_identifiers(frame, self.keep, y) if hasattr(X, "columns") else {}
        is_used = np.array([name not in identifiers for name in frame.columns.tolist()])
        self.is_categorical_ = ~is_numeric
        for index in np.flatnonzero(~is_numeric).tolist():
            self.is_categorical_[index] = not is_numeric_column(frame.iloc[:, index])

        numeric = np.flatnonzero(is_used & ~self.is_categorical_)
        self._learn_numbers(take_columns(frame, numeric), numeric, y)
        is_used[numeric] = self.value_counts_[numeric] > 0
        is_used[self.token_sources_] = True
        categorical = np.flatnonzero(is_used & self.is_categorical_).tolist()
        self._learn_categories(frame, categorical)
        is_used[self.is_categorical_] = False
        is_used[self.category_sources_] = True
        if not is_used.any():
            reasons = "".join(f" {name!r}: {reason}." for name, reason in identifiers.items())
            raise ValueError(
                f"X has no feature column: each column is empty or an identifier.{reasons} "
                "To use an identifier as a feature, pass an array or list it in X.attrs['keep']."
            )
        self.dropped_ = np.flatnonzero(~is_used)
        self._build_derived_state()
        return self

    def transform(self, X: Any) -> FloatArray:
        """Encode a table as finite numbers.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The table to encode. A data frame may lack the dropped columns, and have extra ones.

        Returns
        -------
        X_encoded : ndarray of shape (n_samples, n_outputs)
            The encoded table. Floats that need no conversion or imputation are not copied.

        Raises
        ------
        ValueError
            If a used column is absent or unparsable, or fails the range check.
        """
        return self._encode_table(X, check_range=self.check_range)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> LabelArray:
        """Return the names of the output columns.

        Parameters
        ----------
        input_features : array-like of shape (n_features_in_,), default=None
            The input column names. They must equal ``feature_names_in_`` if that is defined.

        Returns
        -------
        names : ndarray of shape (n_outputs,)
            The input name for a numeric column, and ``name=category`` for an indicator column.
        """
        check_is_fitted(self, "sources_")
        names = get_input_names(self)
        if input_features is not None:
            expected, names = names, np.asarray(input_features, dtype=object)
            if hasattr(self, "feature_names_in_") and not np.array_equal(expected, names):
                raise ValueError("input_features is not equal to feature_names_in_.")
            if len(names) != len(expected):
                raise ValueError(
                    f"input_features should have length equal to {len(expected)}, got {len(names)}."
                )
        outputs = []
        for source in self._used_sources.tolist():
            if self.is_categorical_[source]:
                categories = self._category_encoders[source].output_categories
                outputs += [f"{names[source]}={category}" for category in categories]
            else:
                words = self._word_values.get(source, ())
                outputs += [str(names[source]), *(f"{names[source]}={word}" for word in words)]
        return np.array(outputs, dtype=object)

    @reject_dask
    def unseen_categories(self, X: Any) -> dict[Any, list[str]]:
        """Find the categories of X that were not learned in ``fit``.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The table to inspect.

        Returns
        -------
        unseen : dict
            The sorted unseen categories by column name, for the columns that have any.
        """
        check_is_fitted(self, "sources_")
        frame, indices = self._locate_columns(convert_to_frame(X))
        notations, unseen = get_notations(frame), {}
        for source, encoder in self._category_encoders.items():
            column = frame.iloc[:, indices[source]]
            notation = notations.get(column.name, DEFAULT_NOTATION)
            if categories := encoder.find_unseen_categories(column, notation):
                unseen[column.name] = categories
        return unseen

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _get_fitted_values(self) -> dict[str, Any]:
        return describe_columns(self, self._used_sources) if hasattr(self, "dropped_") else {}

    def _restrict_columns(self, sources: IntArray) -> None:
        """Drop all other input columns, which a data frame to transform may then lack."""
        self.dropped_ = np.setdiff1d(np.arange(self.n_features_in_), sources)
        self._build_derived_state()

    def _build_derived_state(self) -> None:
        self._used_sources = np.delete(np.arange(self.n_features_in_), self.dropped_)
        counts = np.bincount(self.category_sources_, minlength=self.n_features_in_)
        output_counts = np.where(self.is_categorical_, counts - (counts == 2), 1)
        self._numeric_sources = self._used_sources[~self.is_categorical_[self._used_sources]]
        self._notations = self._build_notations()
        self._word_values = {
            source: {k: v for k, v in notation.token_values.items() if is_word_token(k)}
            for source, notation in self._notations.items()
            if any(map(is_word_token, notation.token_values))
        }
        for source, words in self._word_values.items():
            output_counts[source] += len(words)
        self._sources = np.repeat(self._used_sources, output_counts[self._used_sources])
        self._converter = None if self.ranges_ is None else self._build_converter()
        self._category_encoders = {
            source: CategoryEncoder(
                self.categories_[self.category_sources_ == source].tolist(),
                self.category_shares_[self.category_sources_ == source],
                is_format_1=self.ranges_ is None,
            )
            for source in self._used_sources[self.is_categorical_[self._used_sources]].tolist()
        }
        self._accepts_numeric_arrays = not (
            hasattr(self, "feature_names_in_")
            or self.is_categorical_.any()
            or (self.missing_tokens_ is not None and len(self.missing_tokens_))
        )

    def _build_notations(self) -> dict[int, Notation]:
        """Return the notations of the numeric columns in use by input index, defaults omitted."""
        state = [getattr(self, k) for k, spec in get_fitted_specs(self).items() if spec.optional]
        if all(value is None for value in state):
            return {}
        if any(value is None for value in state) or not (
            set(self.decimal_marks_) <= {"", ".", ","}
            and set(self.percent_divisors_.tolist()) <= {0, 1, 100}
            and (self.ranges_[:, 0] <= self.ranges_[:, 1]).all()
            and (self.value_counts_ >= 0).all()
        ):
            raise ValueError("TableEncoder's ranges_ and notations are incomplete or invalid.")
        token_values: dict[int, dict[str, float]] = {}
        entries = self.token_sources_.tolist(), self.tokens_.tolist(), self.token_values_.tolist()
        for source, token, value in zip(*entries, strict=True):
            token_values.setdefault(source, {})[token] = value
        has_notation = (self.decimal_marks_ != "") | (self.percent_divisors_ > 0)
        has_notation[self.token_sources_] = True
        return {
            source: Notation(
                self.decimal_marks_[source] or None,
                int(self.percent_divisors_[source]),
                token_values=token_values.get(source, {}),
            )
            for source in self._numeric_sources[has_notation[self._numeric_sources]].tolist()
        }

    def _build_converter(self) -> NumberConverter:
        sources = self._numeric_sources
        names = getattr(self, "feature_names_in_", None)
        labels = (sources if names is None else names[sources]).tolist()
        minimums, maximums = self.ranges_[sources, 0], self.ranges_[sources, 1]
        counts, log_statistics = self.value_counts_[sources], self.log_statistics_[sources]
        ranges = TrainingRanges(labels, minimums, maximums, counts, log_statistics)
        notations = {
            int(np.searchsorted(sources, source)): notation
            for source, notation in self._notations.items()
            if notation.percent_divisor or notation.token_values
        }
        return NumberConverter(ranges, notations, self.missing_codes_.tolist())

    def _encode_table(self, X: Any, *, check_range: bool, should_warn: bool = True) -> FloatArray:
        """Transform X to an array, regardless of scikit-learn's output configuration."""
        notations: dict[int, Notation] = {}
        session, is_complete = ACTIVE_SESSION.get(), False
        if self._is_numeric_array(X):
            numbers = X[:, self._used_sources] if len(self.dropped_) else X
            is_single_row = len(X) == 1 and session is None and not len(self.dropped_)
            if is_single_row and self._converter and self._converter.is_passthrough_row(X):
                return X
            with np.errstate(over="ignore", invalid="ignore"):
                is_complete = is_all_finite(X)
        if not is_complete:
            if "_sources" not in vars(self):
                check_is_fitted(self, "sources_")
            frame, indices = self._locate_columns(convert_to_frame(X))
            numeric = take_columns(frame, indices[self._numeric_sources])
            numbers, notations, is_complete = self._parse_numbers(numeric)
        should_warn = should_warn and session is None
        if self._converter is not None and numbers.size:
            converted = self._converter.convert_numbers(numbers, notations, check_range=check_range)
            numbers, is_complete = converted, is_complete and converted is numbers
        word_indicators = {
            source: numbers[:, self._numeric_sources.searchsorted([source])] == [*words.values()]
            for source, words in self._word_values.items()
        }
        if not is_complete:
            is_missing = np.isnan(numbers)
            if should_warn and len(empty := self._numeric_sources[is_missing.all(axis=0)]):
                warn_empty_columns(get_input_names(self)[empty])
            medians = self.medians_[self._numeric_sources].astype(numbers.dtype)
            numbers = np.where(is_missing, medians, numbers)
        if not (word_indicators or self._category_encoders):
            return numbers
        result = np.empty((len(numbers), len(self._sources)), numbers.dtype)
        result[:, np.searchsorted(self._sources, self._numeric_sources)] = numbers
        for source, indicators in word_indicators.items():
            result[:, np.flatnonzero(self._sources == source)[1:]] = indicators
        named_notations = get_notations(frame) if self._category_encoders else {}
        should_raise = check_range and (session is None or session.check_range)
        for source, encoder in self._category_encoders.items():
            column = frame.iloc[:, indices[source]]
            notation = named_notations.get(column.name, DEFAULT_NOTATION)
            start, stop = np.searchsorted(self._sources, [source, source + 1])
            result[:, start:stop] = encoder.encode_column(
                column, notation, should_warn=should_warn, should_raise=should_raise
            )
        return result

    def _parse_numbers(self, frame: pd.DataFrame) -> tuple[FloatArray, dict[int, Notation], bool]:
        """Return the numeric columns, their notations by index, and whether no value is missing."""
        notations = _get_notations_by_index(frame)
        if matrix := convert_to_matrix(frame):
            numbers, is_complete = matrix
        else:
            words = () if self.tokens_ is None else set(self.tokens_)
            numbers = np.empty(frame.shape, order="F")
            for index, (_, column) in enumerate(frame.items()):
                trained = self._notations.get(self._numeric_sources[index], DEFAULT_NOTATION)
                numbers[:, index], notation = parse_new_column(column, None, words, trained)
                if column.dtype.kind == "O":
                    notations[index] = notation
            check_no_infinity(numbers, frame.index, frame.columns.tolist())
            is_complete = False
        notations = {i: n for i, n in notations.items() if n.is_conversion_needed}
        if self.ranges_ is None and notations:
            return _mask_format_1_tokens(numbers, notations, frame.columns), {}, False
        return numbers, notations, is_complete

    def _learn_numbers(self, frame: pd.DataFrame, sources: IntArray, y: ArrayLike | None) -> None:
        """Learn the notation, range and median of the numeric columns, which are ``frame``."""
        matrix = convert_to_matrix(frame)
        if matrix is None:  # a column that did not parse with the others, which may raise now
            matrix = convert_to_matrix(frame := parse_number_columns(frame))
        assert matrix is not None
        numbers = matrix[0]
        notations = _get_notations_by_index(frame)
        self._learn_notations({sources[index]: notations[index] for index in sorted(notations)})
        if len(self.tokens_):
            numbers = numbers.copy()
            for source, value in zip(self.token_sources_, self.token_values_, strict=True):
                column = numbers[:, np.searchsorted(sources, source)]
                column[column == value] = np.nan
        statistics = _compute_order_statistics(numbers)
        codes = {code for notation in notations.values() for code in notation.missing_codes}
        extremes = statistics[:, :2].T.astype(numbers.dtype)
        candidates = np.flatnonzero(has_code_digits(extremes).any(axis=0))
        codes_by_column = {i: find_missing_codes(numbers[:, i], extremes) for i in candidates}
        if any(codes_by_column.values()):
            numbers = numbers.copy()
            for index, column_codes in codes_by_column.items():
                numbers[np.isin(numbers[:, index], column_codes), index] = np.nan
                codes.update(column_codes)
            statistics = _compute_order_statistics(numbers)
        self.missing_codes_ = np.array(sorted(codes), np.float64)
        table = np.zeros((self.n_features_in_, 4))
        table[sources] = np.where(np.isnan(statistics), 0, statistics)
        self.ranges_, self.medians_ = table[:, :2].copy(), table[:, 2].copy()
        self.value_counts_ = table[:, 3].astype(np.intp)
        self.log_statistics_ = np.zeros((self.n_features_in_, 3))
        if (session := ACTIVE_SESSION.get()) is None or session.check_range:
            self.log_statistics_[sources] = compute_log_statistics(numbers, y)

    def _learn_notations(self, notations: dict[int, Notation]) -> None:
        self.decimal_marks_ = np.full(self.n_features_in_, "", "U1")
        self.percent_divisors_ = np.zeros(self.n_features_in_, np.intp)
        entries: list[tuple[str, int, float]] = []
        for source, notation in notations.items():
            self.decimal_marks_[source] = notation.decimal or ""
            self.percent_divisors_[source] = notation.percent_divisor
            entries += [(token, source, value) for token, value in notation.token_values.items()]
        self.tokens_ = np.array([token for token, _, _ in entries], dtype=object)
        self.token_sources_ = np.array([source for _, source, _ in entries], np.intp)
        self.token_values_ = np.array([value for _, _, value in entries], np.float64)

    def _is_numeric_array(self, X: Any) -> bool:
        """Return whether X needs no data frame, which costs more than predicting one row."""
        is_matrix = type(X) is np.ndarray and X.dtype in self._dtypes and X.ndim == 2 and X.size > 0
        is_accepted = is_matrix and vars(self).get("_accepts_numeric_arrays", False)
        return is_accepted and X.shape[1] == self.n_features_in_

    def _learn_categories(self, frame: pd.DataFrame, indices: list[int]) -> None:
        categories, sources, frequencies = [], [], []
        notations = get_notations(frame)
        for source in indices:
            column = frame.iloc[:, source]
            is_declared = notations.get(column.name, DEFAULT_NOTATION).is_declared
            texts, codes = encode_categories(column, is_declared=is_declared)
            counts = np.bincount(codes[codes >= 0])
            most_frequent = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
            categories += [texts[k] for k in most_frequent]
            sources += [source] * len(most_frequent)
            frequencies += list(counts[most_frequent] / counts.sum())
        self.categories_ = np.array(categories, dtype=object)
        self.category_sources_ = np.array(sources, dtype=np.intp)
        self.category_shares_ = np.array(frequencies, dtype=np.float64)

    def _locate_columns(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, IntArray]:
        """Return the frame with nulls for missing tokens, and each input column's index in it."""
        indices = np.arange(self.n_features_in_)
        names = getattr(self, "feature_names_in_", None)
        if names is None or names.tolist() != frame.columns.tolist():
            frame, indices[self._used_sources] = self._match_columns(frame)
        missing_tokens = [] if self.missing_tokens_ is None else self.missing_tokens_.tolist()
        return mask_missing_tokens(frame, missing_tokens), indices

    def _match_columns(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, IntArray]:
        """Return the frame, possibly reordered, and the indices of the used columns in it."""
        if hasattr(self, "feature_names_in_"):
            names = self.feature_names_in_[self._used_sources]
            indices = frame.columns.get_indexer(names)
            has_default_names = frame.columns.equals(pd.RangeIndex(frame.shape[1]))
            if (is_absent := indices < 0).any() and not has_default_names:
                matches = match_numeric_names(names[is_absent], frame.columns.tolist())
                indices[is_absent] = np.where(np.isin(matches, indices), -1, matches)
            if (indices >= 0).all():
                return frame, indices
            if frame.columns.inferred_type == "string" or (indices >= 0).any():
                raise ValueError(
                    "The feature names should match those that were passed during fit. "
                    f"X lacks {format_quoted_list(names[indices < 0], 10)}."
                )
        else:
            frame = align_column_names(self, frame)
        validate_data(self, frame, reset=False, skip_check_array=True)
        return frame, self._used_sources


def _get_notations_by_index(frame: pd.DataFrame) -> dict[int, Notation]:
    return {frame.columns.get_loc(name): entry for name, entry in get_notations(frame).items()}


def _mask_format_1_tokens(
    numbers: FloatArray, notations: dict[int, Notation], names: pd.Index
) -> FloatArray:
    """Return the numbers with NaN for "none", which is a missing value in format 1."""
    numbers = numbers.copy()
    for index, notation in notations.items():
        is_ambiguous = notation.is_grouped and notation.decimal is None
        if notation.is_boolean or is_ambiguous or notation.token_values.keys() - {"none"}:
            raise ValueError(
                f"Column {names[index]!r} holds text that needs the column's training range, which "
                "a model file of format 1 lacks. Pass numbers only, or fit the model again."
            )
        numbers[np.isin(numbers[:, index], list(notation.token_values.values())), index] = np.nan
    return numbers


def _compute_order_statistics(numbers: FloatArray) -> FloatArray:
    """Return each column's minimum, maximum, median and number of values, NaN excluded."""

    def compute_block(block: slice) -> FloatArray:
        # A vectorized sort is several times faster than nanmedian, and puts NaN last.
        values = np.array(numbers[:, block].T, order="C")
        values.sort()
        counts = len(numbers) - np.isnan(values).sum(axis=1)
        columns = np.arange(len(values))
        medians = values[columns, (counts - 1) // 2] / 2 + values[columns, counts // 2] / 2
        return np.column_stack([values[:, 0], values[columns, counts - 1], medians, counts])

    blocks = split_range(numbers.shape[1], max(16, 2**20 // len(numbers)))
    return np.concatenate([np.empty((0, 4)), *map_threads(compute_block, blocks)])
