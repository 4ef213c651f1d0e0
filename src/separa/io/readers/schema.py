"""The columns that a model requires, and their lookup in another file."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from separa._base.column_names import match_numeric_names
from separa._runtime.arguments import format_argument
from separa._runtime.text import format_count, format_quoted_list
from separa.io.readers.labels import has_role_name
from separa.io.readers.table import SourceTable
from separa.preprocessing.identifier_rules import is_unnamed_column
from separa.preprocessing.notation import Notation
from separa.preprocessing.value_parsing import MISSING_TEXTS, normalize_text


@dataclass
class Schema:
    """The columns of a training table, which a model file stores for reading new data.

    Attributes
    ----------
    features : list of str
        The model's input columns, in order.
    categorical : list of str
        The features that are not numeric.
    target : str or None
        The label column.
    ids : list of str
        The columns that are copied to the predictions.
    columns : list of str
        All columns of the training file, in order, for matching a file without a header.
    classes : list of str
        The class labels, to which variants in a test set are normalized.
    group : list of str
        The group column, if there is one.
    decimal : str or None
        The decimal mark, for a later file with too few numbers to determine its own.
    missing : list of str
        The additional missing-value tokens.
    notations : dict
        The fields of each feature's `Notation`, by name, unless all have their defaults.
    """

    features: list[str]
    categorical: list[str] = field(default_factory=list)
    target: str | None = None
    ids: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    group: list[str] = field(default_factory=list)
    decimal: str | None = None
    missing: list[str] = field(default_factory=list)
    notations: dict[str, dict[str, Any]] = field(default_factory=dict)

    def get_notations(self) -> dict[str, Notation]:
        """Return the features' notations by name."""
        return {name: Notation(**fields) for name, fields in self.notations.items()}

    @classmethod
    def from_model(cls, model: Any) -> Schema:
        """Build the schema of the columns that an estimator or pipeline was fitted on."""
        numbered = [f"column {i + 1}" for i in range(model.n_features_in_)]
        names = [str(name) for name in getattr(model, "feature_names_in_", numbered)]
        encoder = _find_table_encoder(model)
        if encoder is None or encoder.n_features_in_ != len(names):
            return cls(names, columns=names)
        text_indices = sorted({*np.flatnonzero(encoder.is_categorical_), *encoder.dropped_})
        notations = {names[i]: vars(notation) for i, notation in encoder._notations.items()}
        for category, source in zip(encoder.categories_, encoder.category_sources_, strict=True):
            if category in MISSING_TEXTS:
                notations[names[source]] = vars(Notation(is_declared=True))
        missing = [] if encoder.missing_tokens_ is None else encoder.missing_tokens_.tolist()
        categorical = [names[i] for i in text_indices]
        return cls(names, categorical, columns=names, missing=missing, notations=notations)

    def locate_columns(self, table: SourceTable) -> dict[str, int]:
        """Return the index in ``table`` of every feature, and of the other known columns it has."""
        requested = [*self.features, *self.ids, *self.group, *filter(None, [self.target])]
        found = _match_columns_by_name(list(dict.fromkeys(requested)), table.column_names)
        missing = [name for name in self.features if name not in found]
        names = [name for j, name in enumerate(table.column_names) if j != table.label_index]
        is_unnamed = [all(map(is_unnamed_column, side)) for side in (self.features, names)]
        # "column 3" is a position, which the label column shifts, unless it is a sparse index.
        if any(is_unnamed) and not (table.is_sparse and self.target not in self.columns):
            found = self._match_by_position(table)
            if not all(is_unnamed) or len(found) < len(self.columns):
                numbers = format_quoted_list(found[name] + 1 for name in self.features)
                table.notes.append(f"Matched the features by position, to columns {numbers}.")
        elif missing:
            hint = "" if found else f" If that row is data, pass {format_argument('header', 0)}."
            raise ValueError(
                f"The model needs {format_count(len(missing), 'column')} that the file lacks: "
                f"{format_quoted_list(missing)}. The file has "
                f"{format_quoted_list(table.column_names, 12)}.{hint}"
            )
        if self.target is not None and table.label_index is not None:
            found.setdefault(self.target, table.label_index)
        return found

    def _match_by_position(self, table: SourceTable) -> dict[str, int]:
        target = [self.target] if self.target else []
        unlabeled = [name for name in self.columns if name != self.target]
        layouts = [self.columns, unlabeled, self.features]
        if self.target in self.columns:
            layouts.append([name for name in self.columns if name in {*self.features, *target}])

        names = table.column_names
        width = len(names) - table.is_matrix  # a matrix stores its labels separately
        named = [j for j, name in enumerate(names) if has_role_name(name) or j == table.label_index]
        mappings = []
        for excluded in (set(), table.blank_indices):
            indices = [j for j in range(width) if j not in excluded]
            others = [j for j in indices if j not in named]
            if named and len(others) == len(self.features):
                mappings.append(dict(zip(self.features, others, strict=True)))
            elif layout := next((x for x in layouts if len(x) == len(indices)), None):
                mappings.append(dict(zip(layout, indices, strict=True)))
        if len({tuple(mapping[name] for name in self.features) for mapping in mappings}) == 1:
            return mappings[0]
        if mappings:
            raise ValueError(
                "The file has an empty column, which may be a feature or an extra separator. "
                "Remove it, or fill it with ? if it is a feature."
            )
        expected = " or ".join(map(str, sorted({len(layout) for layout in layouts if layout})))
        raise ValueError(
            f"The file has {format_count(width - len(table.blank_indices), 'column')}; expected "
            f"{expected}. Columns are matched by position unless both files have a header."
        )


def _match_columns_by_name(requested: list[str], names: list[str]) -> dict[str, int]:
    """Match names exactly, then up to case or number format where that is unambiguous."""
    indices = {name: j for j, name in enumerate(names)}
    found = {name: indices.pop(name) for name in requested if name in indices}
    if unmatched := [name for name in requested if name not in found]:
        normalized: dict[str, list[int]] = {}
        for name, j in indices.items():
            normalized.setdefault(normalize_text(name), []).append(j)
        for name in unmatched:
            if len(matches := normalized.pop(normalize_text(name), [])) == 1:
                found[name] = matches[0]
    if unmatched := [name for name in requested if name not in found]:
        used = set(found.values())
        pairs = zip(unmatched, match_numeric_names(unmatched, names).tolist(), strict=True)
        found |= {name: j for name, j in pairs if j >= 0 and j not in used}
    return found


def _find_table_encoder(model: Any) -> Any:
    if hasattr(model, "is_categorical_"):
        return model
    parts = [step for _, step in getattr(model, "steps", [])[:1]]
    parts += [part for part in vars(model).values() if hasattr(part, "get_params")]
    return next((found for found in map(_find_table_encoder, parts) if found is not None), None)
