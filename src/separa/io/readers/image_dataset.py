"""Reading a set of images with its labels, groups and train, test and validation directories.

Without a labels file, the classes come from the directories or the prefixes of the file names.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from separa._runtime.arguments import format_argument
from separa._runtime.arrays import IntArray, LabelArray
from separa._runtime.text import format_count, format_quoted_list
from separa.io.readers.contents import Dataset
from separa.io.readers.images import Images
from separa.io.readers.labels import (
    convert_to_label_array,
    describe_classes,
    has_label_name,
    read_labels,
)
from separa.io.readers.labels_file import LabelsFile
from separa.io.readers.table import describe_items
from separa.io.readers.training_input import ColumnRoles, get_named_columns, parse_position
from separa.preprocessing.groups import (
    Grouping,
    attach_grouping,
    find_column_groups,
    find_path_groups,
)
from separa.preprocessing.identifier_rules import ColumnFinding
from separa.preprocessing.value_parsing import convert_to_string, normalize_text

_IMAGE_BATCH_SIZE = 1024
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet")

# The layout alone cannot distinguish train/cat from ill/day1, so the names decide.
_SPLIT_KEYWORDS = {
    "train": r"train(?:ing)?s?|learn(?:ing)?|entrenamiento|entra[iî]nement|apprentissage"
    r"|treino|treinamento|addestramento|обуч\w+|训练|訓練|学習|학습",
    "test": r"test(?:ing|e|s)?|prueba|тест\w*|测试|測試|テスト|테스트",
    "validation": r"val(?:id)?|valida[a-zçãó]+|validierung|dev|eval(?:uation)?|валид\w+"
    r"|验证|驗證|検証|검증",
}
_SPLIT_DIRECTORY_NAME = re.compile(
    r"(?<![^\W\d_])(?:"
    + "|".join(f"(?P<{role}>{words})" for role, words in _SPLIT_KEYWORDS.items())
    + r")(?:set|data|daten|images|imgs|集|数据|データ)?(?![^\W\d_])",
    re.IGNORECASE,
)

_CAMERA_PREFIXES = {"IMG", "PXL", "DSC", "DSCN", "DSCF", "Screenshot"}
_CLASS_PREFIX_PATTERNS = (
    re.compile(r"(.+?)[-_ .(]+\d+(?![^\W_])"),  # cat_001_left, obj1__5, bolt_10mm_1
    re.compile(r"(.+?)[-_ .(]*\d+\)?$"),  # cat1, class_1_003
    re.compile(r"(.+?)[-_ .]"),  # subject01.happy
)
# With # for the number: c#, class_#, obj#, and a quantity such as bolt_#mm.
_NUMBERED_CLASS = re.compile(
    r"(?:[a-z]?|.*(?:class|klasse|clase|classe|label|category|type|grade|digit|类别?)"
    r"|obj(?:ect)?|subject|person)[-_ .]*#|.*#[a-zµ%]{1,3}",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageDataset(Dataset):
    """A `Dataset` of images. If there is a training directory, it holds only those images.

    Attributes
    ----------
    X : Images
        The images, decoded on access.
    y, groups : ndarray of shape (n_samples,), or None
        Each image's class label and group.
    ids : DataFrame of str of shape (n_samples, 1)
        Each image's ``path``.
    rows : ndarray of int of shape (n_samples,)
        Each image's number, from 1, among all images in sorted order.
    notes : list of str
        Sentences on what was read or skipped.
    schema : None
        Images have no columns.
    metadata : DataFrame of str of shape (n_samples, n_columns)
        The labels file's columns other than the id and the target.
    test : ImageDataset or None
        The labeled images of the test directory, or else of the validation directory.
    validation : ImageDataset or None
        The labeled images of the validation directory.
    """

    metadata: pd.DataFrame
    test: ImageDataset | None = None
    validation: ImageDataset | None = None


@dataclass
class _ImageAnnotations:
    """The labels, groups and splits of all images. ``paths`` omit the split directories."""

    images: Images
    splits: dict[str, ImageSplit]
    paths: list[str]
    metadata: pd.DataFrame
    labels: LabelArray | None = None
    label_source: str = ""
    groups: LabelArray | None = None
    group_source: str = ""
    is_ungrouped: bool = False
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_images(cls, images: Images) -> _ImageAnnotations:
        """Detect the splits of ``images``, and leave the labels and groups unset."""
        splits, paths = find_image_splits(images.paths), list(images.paths)
        for split in splits.values():
            for index in split.indices:
                parts = paths[index].split("/")
                paths[index] = "/".join([*parts[: split.level], *parts[split.level + 1 :]])
        return cls(images, splits, paths, pd.DataFrame(index=range(len(images))))

    @property
    def training_indices(self) -> IntArray:
        return self.splits["train"].indices if self.splits else np.arange(len(self.images))

    @property
    def held_out_splits(self) -> dict[str, ImageSplit]:
        return {role: split for role, split in self.splits.items() if role != "train"}

    def get_paths(self, indices: IntArray) -> list[str]:
        return [self.paths[index] for index in indices]


def read_images(
    images: Images, roles: ColumnRoles, labels: LabelsFile | None, require_labels: bool
) -> ImageDataset:
    """Return the labeled training images, or all of them if none has a label and none is needed."""
    return _read_annotated_images(_annotate_images(images, roles, labels), require_labels)


def read_test_images(images: Images, roles: ColumnRoles, labels: LabelsFile | None) -> ImageDataset:
    """Return the labeled images, or only the test directory's if there is a training directory."""
    annotations = _annotate_images(images, roles, labels, require_groups=False)
    data = _read_annotated_images(annotations, True)
    if not annotations.splits:
        return data
    if data.test is None:
        directory = annotations.splits["train"].directory
        raise ValueError(f"The test set has labels only in its training directory {directory!r}.")
    return data.test


def read_image_batches(images: Images) -> Iterator[Dataset]:
    """Yield every image in order, with the labels that the paths show."""
    labels = _annotate_images(images, ColumnRoles(), None).labels
    for start in range(0, len(images), _IMAGE_BATCH_SIZE):
        indices = np.arange(start, min(start + _IMAGE_BATCH_SIZE, len(images)))
        notes = [f"Found {format_count(len(images), 'image')}.", *_describe_non_image_files(images)]
        X, y = images[indices], None if labels is None else labels[indices]
        yield Dataset(X, y, _build_image_ids(X), None, indices + 1, [] if start else notes, None)


def _read_annotated_images(annotations: _ImageAnnotations, require_labels: bool) -> ImageDataset:
    if annotations.labels is None and require_labels:
        message = (
            "Found no classes for the images. Put each class in a subdirectory, start each file "
            f"name with it, as in cat-1.png and dog-1.png, or set {format_argument('labels')}."
        )
        notes = [*annotations.notes, *_describe_image_splits(annotations, {})[:1]]
        raise ValueError(" ".join([message, *notes]))
    data = _build_image_dataset(annotations, annotations.training_indices, annotations.notes)
    held_out = {
        role: _build_image_dataset(annotations, split.indices)
        for role, split in annotations.held_out_splits.items()
        if annotations.labels is not None and pd.notna(annotations.labels[split.indices]).any()
    }
    summary = f"Found {format_count(len(annotations.images), 'image')}."
    data.notes[:1] = [summary, *_describe_image_splits(annotations, held_out)]
    validation = held_out.get("validation")
    return replace(data, test=held_out.get("test", validation), validation=validation)


def _annotate_images(
    images: Images, roles: ColumnRoles, labels: LabelsFile | None, *, require_groups: bool = True
) -> _ImageAnnotations:
    supported = ("target", "group", "id") if labels else ("target", "group")
    for role, columns in roles.get_columns_by_role().items():
        if columns and role not in supported:
            raise ValueError(f"{format_argument(role)} names a column, and images have none.")
    target, group = (str(given[0]) if given else None for given in (roles.target, roles.group))
    annotations = _ImageAnnotations.from_images(images)
    annotations.notes += _describe_non_image_files(images)
    if roles.is_grouping_disabled():
        annotations.is_ungrouped, group = True, None
    # A number, "first" and "last" are directory levels, not columns.
    is_name = group and get_named_columns([group])
    group_column = labels.find_column(str(group), "group") if labels and is_name else None
    if labels is not None:
        _join_labels_file(annotations, labels, roles, group_column)
    if annotations.labels is None and target and not has_label_name(target):
        annotations.labels, source = _extract_image_values(annotations, target, "target")
        annotations.label_source = f"by {source}"
    if annotations.labels is None:
        _assign_path_classes(annotations)
    if labels is not None and group_column == labels.key:
        annotations.groups = np.array(images.paths, dtype=object)
        annotations.group_source = "file name"
    elif group_column:
        annotations.groups = annotations.metadata[group_column].to_numpy(dtype=object)
        annotations.group_source = f"column {group_column!r}"
    elif group:
        with nullcontext() if require_groups else suppress(ValueError):
            groups, source = _extract_image_values(annotations, group, "group")
            annotations.groups, annotations.group_source = groups, source
    return annotations


def _join_labels_file(
    annotations: _ImageAnnotations, labels: LabelsFile, roles: ColumnRoles, group_column: str | None
) -> None:
    images = annotations.images
    if roles.target:
        labels.target = labels.find_column(roles.target[0], "target", is_required=True)
    key = labels.find_column(roles.id[0], "id", is_required=True) if roles.id else None
    labels.set_key(labels.find_key_pair(_build_image_ids(images), key), images.paths)
    labels.choose_target([group_column] if group_column else [])
    if group_column and group_column == labels.target:
        raise ValueError(f"{group_column!r} cannot be both the target and the group.")
    rows = labels.join_rows(
        images.paths,
        [name for name in (labels.target, group_column) if name],
        prefix=f"{images.root.as_posix().removesuffix('.zip')}/",
        optional_indices=[split.indices for split in annotations.held_out_splits.values()],
    )
    annotations.notes.append(labels.describe_join("the file names"))
    if labels.target:
        column = rows.pop(labels.target)
        annotations.labels = convert_to_label_array(read_labels(column, annotations.notes))
        annotations.label_source = f"in {labels.target!r}"
    annotations.metadata = rows


def _extract_image_values(
    annotations: _ImageAnnotations, rule: str, role: str
) -> tuple[LabelArray, str]:
    """Apply ``rule`` to the images. A held-out directory need not follow it."""
    values = np.full(len(annotations.images), None, dtype=object)
    training = annotations.training_indices
    values[training], source = extract_path_values(annotations.get_paths(training), rule, role)
    for split in annotations.held_out_splits.values():
        paths = annotations.get_paths(split.indices)
        try:
            values[split.indices] = extract_path_values(paths, rule, role)[0]
        except ValueError:
            parameter = format_argument(role)
            annotations.notes.append(f"{parameter} does not apply to {split.directory!r}.")
    return values, source


def _assign_path_classes(annotations: _ImageAnnotations) -> None:
    images, training = annotations.images, annotations.training_indices
    root_name = images.root.resolve().name.removesuffix(".zip")
    classes = find_image_classes(annotations.get_paths(training), root_name)
    if classes is None or len(set(classes.labels)) == 1:
        tables = [name for name in images.non_image_paths if name.lower().endswith(_TABLE_SUFFIXES)]
        if tables:
            argument = format_argument("labels", tables[0])
            annotations.notes.append(f"If {tables[0]!r} holds the classes, pass {argument}.")
    if classes is None:
        return
    if classes.series_prefixes:
        annotations.notes.append(
            f"The name prefixes {format_quoted_list(classes.series_prefixes, 3)} differ only in a "
            "number, so they are not classes. If they are, pass a regular expression such as "
            f"{format_argument('target', '^[^_]+')}."
        )
    annotations.labels = np.full(len(images), None, dtype=object)
    annotations.labels[training], annotations.label_source = classes.labels, classes.source
    for split in annotations.held_out_splits.values():
        paths = annotations.get_paths(split.indices)
        annotations.labels[split.indices] = match_image_classes(paths, classes)


def _build_image_dataset(
    annotations: _ImageAnnotations, indices: IntArray, set_notes: Sequence[str] | None = None
) -> ImageDataset:
    """Return the images at ``indices``, without the unlabeled ones if there are labels."""
    images, y, groups, unlabeled = annotations.images, None, None, []
    notes = [f"Found {format_count(len(indices), 'image')}."]
    if annotations.labels is not None:
        is_labeled = pd.notna(annotations.labels[indices])
        unlabeled, indices = images[indices[~is_labeled]].paths, indices[is_labeled]
        if not len(indices):
            raise ValueError(f"No image has a class {annotations.label_source}.")
        y = annotations.labels[indices]
        notes.append(describe_classes(y, annotations.label_source))
    notes += set_notes or []
    notes += describe_items("Dropped", unlabeled, "image", "without a class", 3)
    X = images[indices]
    if annotations.groups is not None and pd.notna(annotations.groups[indices]).all():
        groups = annotations.groups[indices]
        if (is_empty := groups == "").any():
            raise ValueError(
                f"{format_quoted_list(X[is_empty].paths, 3)}: no group in "
                f"{annotations.group_source} of the labels file. Give each image one."
            )
        names = pd.unique(groups)
        summary = f"{format_count(len(names), 'group')} by {annotations.group_source}"
        notes.append(f"{summary}, each kept in one fold: {format_quoted_list(names, 3)}.")
    metadata = annotations.metadata.iloc[indices].reset_index(drop=True)
    grouping = None if groups is None else Grouping(groups, "")
    if annotations.is_ungrouped:
        grouping = Grouping(np.array(X.paths, dtype=object), "")
    elif grouping is None and y is not None:
        y_encoded = pd.factorize(y)[0]
        grouping = _infer_image_grouping(annotations.get_paths(indices), metadata, y_encoded)
    if grouping:
        groups = grouping.groups
        attach_grouping(X, grouping)
        notes += [grouping.format_note()] if grouping.description and set_notes is not None else []
    ids = _build_image_ids(X)
    return ImageDataset(X, y, ids, groups, indices + 1, notes, None, metadata=metadata)


def _infer_image_grouping(paths: list[str], metadata: pd.DataFrame, y: IntArray) -> Grouping | None:
    """Return the groups that the labels file's other columns show, or else the paths."""
    findings = dict.fromkeys(metadata.columns, ColumnFinding("it is in the labels file"))
    return find_column_groups(metadata, findings, y) or find_path_groups(paths, y)


def _build_image_ids(images: Images) -> pd.DataFrame:
    return pd.DataFrame({"path": pd.Series(images.paths, dtype=object)})


def _describe_image_splits(
    annotations: _ImageAnnotations, labeled: dict[str, ImageDataset]
) -> list[str]:
    if not (splits := annotations.splits):
        return []
    count = format_count(len(splits["train"].indices), "image")
    notes = [f"Using only the {count} in {splits['train'].directory!r} for training."]
    for role, split in annotations.held_out_splits.items():
        subject = f"{format_count(len(split.indices), 'image')} in {split.directory!r}"
        if role not in labeled:
            notes.append(f"Dropped {subject}, which have none of the training classes.")
        elif role == "test" or "test" not in labeled:
            notes.append(f"Held out {subject} as the test set.")
            labeled[role].notes[0] = f"Testing on the {subject}."
        else:
            notes.append(f"Dropped {subject}: parameters are tuned within the training images.")
    is_outside = np.ones(len(annotations.images), dtype=bool)
    is_outside[np.concatenate([split.indices for split in splits.values()])] = False
    other_paths = annotations.images[is_outside].paths
    return notes + describe_items("Dropped", other_paths, "other image", max_items=3)


def _describe_non_image_files(images: Images) -> list[str]:
    return describe_items("Skipped", images.non_image_paths, "other file", max_items=3)


@dataclass(frozen=True)
class ImageSplit:
    """The images in the directories of one split. ``level`` is their depth, from 0."""

    directory: str
    level: int
    indices: IntArray


def find_image_splits(paths: list[str]) -> dict[str, ImageSplit]:
    """Return the "train" split with the "test" or "validation" split, or nothing."""
    levels = zip_longest(*(path.split("/")[:-1] for path in paths), fillvalue="")
    for level, level_names in enumerate(levels):
        distinct = set(level_names) - {""}
        directories: dict[str, list[str]] = {}
        affixes = set()
        for name in sorted(distinct):
            if match := _SPLIT_DIRECTORY_NAME.search(convert_to_string(name)):
                directories.setdefault(str(match.lastgroup), []).append(name)
                affixes.add(_SPLIT_DIRECTORY_NAME.sub("", match.string).strip("-_ .0123456789"))
        # Beside car/, the directories train/ and test_tube/ are classes.
        if len(directories) < 2 or not (len(affixes) == 1 or len(directories) == len(distinct)):
            continue
        if "train" not in directories:
            directories["train"] = directories.pop("validation")
        return {
            role: ImageSplit(", ".join(names), level, np.flatnonzero(np.isin(level_names, names)))
            for role, names in sorted(directories.items())
        }
    return {}


@dataclass(frozen=True)
class ImageClasses:
    """Each image's class or None, and a description of its source.

    ``prefix`` is the pattern that extracted the classes from the file names, if any.
    ``series_prefixes`` are name prefixes that were rejected as classes.
    """

    labels: LabelArray
    source: str
    prefix: re.Pattern[str] | None = None
    series_prefixes: tuple[str, ...] = ()


def find_image_classes(paths: list[str], root_name: str) -> ImageClasses | None:
    """Return the classes that ``paths`` show. ``root_name`` names the directory that holds them."""
    shared = _find_shared_directories(paths)
    # An image next to the only top-level directory does not hide the classes inside it.
    level = len(_find_shared_directories([p for p in paths if p.count("/") > len(shared)]))
    labels = _get_directory_names(paths, level)
    if len(set(labels) - {None}) > 1:
        return ImageClasses(labels, "by subdirectory")
    series: tuple[str, ...] = ()
    is_numbered = all(PurePosixPath(path).stem.isdecimal() for path in paths)
    for prefix in () if is_numbered else _CLASS_PREFIX_PATTERNS:
        labels = _get_name_prefixes(paths, prefix)
        classes = set(labels) - {None, *_CAMERA_PREFIXES}
        if 1 < len(classes) <= len(paths) / 2 and list(labels).count(None) < len(paths) / 2:
            if not _is_numbered_series(classes):
                return ImageClasses(labels, "by file name prefix", prefix)
            series = series or tuple(sorted(classes))
    if not (shared or series):
        return None
    label = convert_to_string(shared[-1] if shared else root_name)
    labels = np.full(len(paths), label, dtype=object)
    return ImageClasses(labels, "by subdirectory", series_prefixes=series)


def match_image_classes(paths: list[str], training: ImageClasses) -> LabelArray | None:
    """Return held-out images' classes by the training images' rule, or None if none is known."""
    known = {normalize_text(label): label for label in set(training.labels) - {None}}
    if training.prefix:
        candidates = [_get_name_prefixes(paths, training.prefix)]
    else:
        depth = max(path.count("/") for path in paths)
        candidates = [_get_directory_names(paths, level) for level in range(depth)]

    def count_known_classes(labels: LabelArray) -> int:
        return len(known.keys() & map(normalize_text, set(labels) - {None}))

    labels = max(candidates, key=count_known_classes, default=None)
    if labels is None or not count_known_classes(labels):
        return None
    spellings = {label: known.get(normalize_text(label), label) for label in set(labels) - {None}}
    spellings |= {label: label for label in training.labels}
    return np.array([spellings.get(label) for label in labels], dtype=object)


def extract_path_values(paths: list[str], rule: str, role: str) -> tuple[LabelArray, str]:
    """Return a value for each path, by directory level or regular expression, and its source.

    Level 1 is the first that differs among ``paths``, and -1 is each image's own directory.
    """
    level = parse_position(rule)
    parameter = format_argument(role)
    if level == 0:
        raise ValueError(f"{parameter} expects a directory level from 1, or from -1; got 0.")
    if level is not None:
        index = level if level < 0 else len(_find_shared_directories(paths)) + level - 1
        values, source = _get_directory_names(paths, index), f"directory level {level}"
    else:
        values, source = _extract_pattern_matches(paths, rule, role), f"the pattern '{rule}'"
    if missing := [path for path, value in zip(paths, values, strict=True) if not value]:
        raise ValueError(
            f"{parameter}: {source} gives no value for {format_count(len(missing), 'image')}: "
            f"{format_quoted_list(missing, 3)}. Pass a directory level such as 2, a regular "
            f"expression such as '^(.+?)_', or a column of the {format_argument('labels')} file."
        )
    return values, source


def _extract_pattern_matches(paths: list[str], rule: str, role: str) -> LabelArray:
    """Return the captured text, or the full match, in each name; failing that, in each path."""
    try:
        pattern = re.compile(rule)
    except re.PatternError as error:
        argument = format_argument(role, rule)
        raise ValueError(f"{argument} is not a regular expression: {error}.") from error
    matches = [pattern.search(convert_to_string(path.rpartition("/")[2])) for path in paths]
    if not any(matches):
        matches = [pattern.search(convert_to_string(path)) for path in paths]
    values = [m and "_".join(filter(None, m.groups() or [m[0]])) for m in matches]
    return np.array(values, dtype=object)


def _is_numbered_series(prefixes: set[str]) -> bool:
    """Return whether the prefixes number runs of one kind, as exp1 and exp2 do."""
    templates = {re.sub(r"\d+", "#", prefix).lower() for prefix in prefixes}
    if len(templates) > 1 or "#" not in (template := templates.pop()):
        return False
    is_serial = any(re.search(r"\d{5}", prefix) for prefix in prefixes)
    return is_serial or not _NUMBERED_CLASS.fullmatch(template)


def _find_shared_directories(paths: list[str]) -> list[str]:
    """Return the leading directories of all paths, such as one that an archive wraps them in."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def _get_directory_names(paths: list[str], index: int) -> LabelArray:
    directories = (path.split("/")[:-1] for path in paths)
    names = [parts[index] if -len(parts) <= index < len(parts) else None for parts in directories]
    return np.array([name and convert_to_string(name) for name in names], dtype=object)


def _get_name_prefixes(paths: list[str], prefix: re.Pattern[str]) -> LabelArray:
    matches = (prefix.match(PurePosixPath(path).stem) for path in paths)
    return np.array([match and convert_to_string(match[1]) for match in matches], dtype=object)
