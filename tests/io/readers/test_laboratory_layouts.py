"""Samples in columns, GEO series matrices, multi-row headers and Orange's header."""

import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from separa.cli.app import run
from separa.io.readers import sources
from separa.io.readers.dataset import read_batches
from separa.io.readers.schema import Schema

SAMPLE_IDS = [f"K{number}" for number in range(11, 23)]
LABELS = ["case", "control"] * 6


def format_text(rows, separator=",", decimal=".", **style):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **style).writerows(
        [str(value).replace(".", decimal) if isinstance(value, float) else value for value in row]
        for row in rows
    )
    return file.getvalue()


def format_xlsx(rows, merged=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append([None if value == "" else value for value in row])
    for cell_range in merged:
        book.active.merge_cells(cell_range)
    book.save(file)
    return file.getvalue()


def pad_rows(rows):
    width = max(map(len, rows))
    return [[*row, *[""] * (width - len(row))] for row in rows]


FORMATTERS = {
    "csv": format_text,
    "quoted tsv": lambda rows: format_text(rows, "\t", quoting=csv.QUOTE_NONNUMERIC),
    "decimal commas": lambda rows: "\ufeff" + format_text(rows, ";", ","),
    "title": lambda rows: format_text([["Study 4"], [], *rows]),
    "padded title": lambda rows: format_text(pad_rows([["Study 4"], [], *rows, [], []])),
    "empty rows": lambda rows: format_text(rows, lineterminator="\n\n"),
    "empty column": lambda rows: format_text([[*row, ""] for row in rows]),
    "gzip": lambda rows: gzip.compress(format_text(rows).encode()),
    "xlsx": format_xlsx,
    "xlsx with a title": lambda rows: format_xlsx([["Study 4"], [], *rows], ["A1:D1"]),
}
parametrize_formats = pytest.mark.parametrize("formatter", FORMATTERS.values(), ids=FORMATTERS)


@pytest.fixture
def features(rng):
    """Twelve samples of fifteen features with different means."""
    values = rng.normal(rng.uniform(5, 50, 15), 1, (12, 15)).round(2)
    return pd.DataFrame(values, columns=[f"acid {letter}" for letter in "abcdefghijklmno"])


def get_feature_rows(features):
    return [[name, *column.tolist()] for name, column in features.items()]


def assert_features_equal(data, features, labels=LABELS):
    assert data.X.columns.tolist() == features.columns.tolist()
    np.testing.assert_array_equal(data.X, features)
    assert (None if data.y is None else data.y.tolist()) == labels


@parametrize_formats
@pytest.mark.parametrize(("name", "target"), [("LABEL", None), ("Gruppe", None), ("组", "组")])
def test_samples_in_columns_are_detected(formatter, name, target, features, read_data, write_data):
    rows = [["Probe", *SAMPLE_IDS], [name, *LABELS], *get_feature_rows(features)]
    data = read_data(formatter(rows), target)
    assert_features_equal(data, features)
    assert data.ids.iloc[:, 0].tolist() == SAMPLE_IDS
    [batch] = read_batches(write_data(formatter([rows[0], *rows[:1:-1]])), data.schema)
    assert_features_equal(batch, features, None)
    assert batch.ids.iloc[:, 0].tolist() == SAMPLE_IDS


@pytest.mark.parametrize("target", [None, "class"])
@pytest.mark.parametrize("labels", [LABELS, ["0", "1"] * 6, ["01", "1"] * 6])
@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
def test_transposed_frame_may_have_labels_last(method, labels, target, features, read_data):
    frame = features.astype(str).assign(**{"class": labels}).T.rename(columns=str)
    assert_features_equal(read_data(getattr(frame, method)(), target), features, labels)


def test_label_row_is_found_after_the_first_block(rng, read_data, monkeypatch):
    monkeypatch.setattr(sources, "_TEXT_BLOCK_LENGTH", 2000)
    features = pd.DataFrame(rng.normal(size=(12, 900)).round(3)).add_prefix("g")
    rows = [["", *SAMPLE_IDS], *get_feature_rows(features), ["kind", *LABELS]]
    assert_features_equal(read_data(format_text(rows)), features)


def test_single_transposed_sample_is_predicted(features, read_data, write_data):
    schema = read_data(features.assign(kind=LABELS)).schema
    content = format_text([["", "K1"], *get_feature_rows(features[:1])])
    [batch] = read_batches(write_data(content), schema)
    assert_features_equal(batch, features[:1], None)


@pytest.fixture
def spectra(rng):
    axis = np.arange(1800.5, 1700, -2)
    values = np.sin(axis / 9) * rng.uniform(1, 2, (12, 1)) + rng.normal(0, 0.02, (12, len(axis)))
    return pd.DataFrame(values.round(4), columns=list(map(str, axis)))


@parametrize_formats
@pytest.mark.parametrize(("header", "labels"), [(SAMPLE_IDS, None), (LABELS, LABELS)])
def test_spectra_with_axis_column_are_transposed(formatter, header, labels, spectra, read_data):
    rows = [[float(name), *values] for name, *values in get_feature_rows(spectra)]
    data = read_data(formatter([["Wellenzahl", *header], *rows]), None, require_labels=False)
    np.testing.assert_array_equal(data.X, spectra)
    assert [float(name.replace(",", ".")) for name in data.X] == [row[0] for row in rows]
    assert (None if data.y is None else data.y.tolist()) == labels


def test_ambiguous_matrix_error_suggests_transpose(features, read_data):
    content = format_text([["gene", *SAMPLE_IDS], *get_feature_rows(features)])
    with pytest.raises(ValueError, match="transpose=True"):
        read_data(content, None)
    data = read_data(content, None, transpose=True, require_labels=False)
    assert_features_equal(data, features, None)


@parametrize_formats
def test_expression_matrix_is_joined_with_labels_file(formatter, features, read_data, write_data):
    labels = write_data(pd.DataFrame({"sample": SAMPLE_IDS, "kind": LABELS})[::-1], "labels.csv")
    content = formatter([["gene", *SAMPLE_IDS], *get_feature_rows(features)])
    assert_features_equal(read_data(content, None, labels=labels), features)


def test_transpose_false_overrides_detection(features, read_data):
    rows = [["Sample", *SAMPLE_IDS], ["Label", *LABELS], *get_feature_rows(features)]
    data = read_data(format_text(rows), None, transpose=False, require_labels=False)
    assert data.X.shape == (15, 12)


def test_transposed_table_parses_descriptions_categories_and_missing_values(features, read_data):
    rows = [[name, "an acid", *values] for name, *values in get_feature_rows(features)]
    rows[2][3] = "NA"
    header = [["", "description", *SAMPLE_IDS], ["kind", "", *LABELS], ["sex", "", *"ffm" * 4]]
    data = read_data(format_text([*header, *rows]))
    features.iloc[1, 2] = np.nan
    np.testing.assert_array_equal(data.X[features.columns], features)
    assert data.X["sex"].tolist() == [*"ffm" * 4]


def test_transposed_table_skips_trailing_text_column(features, read_data):
    rows = [[*row, "checked"] for row in get_feature_rows(features)]
    header = [["Sample", *SAMPLE_IDS, "state"], ["Label", *LABELS, ""]]
    assert_features_equal(read_data(format_text([*header, *rows]), None), features)


@pytest.mark.parametrize(("name", "target"), [("Label", None), ("Gruppe", "gruppe")])
def test_repeated_sample_names_are_ids(name, target, features, read_data):
    subjects = [*"ABABCDCDEFEF"]
    rows = [["Sample", *subjects], [name, *LABELS], *get_feature_rows(features)]
    assert_features_equal(data := read_data(format_text(rows), target), features)
    assert data.ids["Sample"].tolist() == subjects


@pytest.mark.parametrize(
    "header",
    [
        [["Tier", "area", "width", "area", "width"]],
        [["side", "L", "L", "R", "R"], ["id", "area", "width", "area", "width"]],
        [["Probe", "Na", "K", "Ca", "Mg"], ["Einheit", "mg", "mg", "g", "g"]],
    ],
)
def test_repeated_words_in_a_header_are_not_classes(header, rng, read_data):
    rows = [[name, *rng.normal(10, 1, 4).round(2).tolist()] for name in SAMPLE_IDS]
    assert read_data(format_text([*header, *rows]), None, require_labels=False).X.shape == (12, 4)


def test_transposed_typo_error_names_its_position(features, read_data):
    rows = [["", *SAMPLE_IDS], ["kind", *LABELS], *get_feature_rows(features)]
    rows[3][4] = "1O.5x1"
    with pytest.raises(ValueError, match=r"5, column 'acid b': '1O\.5x1'"):
        read_data(format_text(rows))


def test_merged_labels_above_samples_are_filled(features, read_data):
    labels = ["kind", "case", *[""] * 5, "control"]
    rows = [labels, ["sample", *SAMPLE_IDS], *get_feature_rows(features)]
    data = read_data(format_xlsx(rows, ["B1:G1", "H1:M1"]))
    assert_features_equal(data, features, sorted(LABELS))


def test_unlabeled_matrix_is_transposed_on_request(features, read_data):
    file = io.BytesIO()
    np.save(file, features.T)
    for content in (file.getvalue(), features.T.to_csv(index=False, header=False)):
        data = read_data(content, None, transpose=True, require_labels=False)
        np.testing.assert_array_equal(data.X, features)


ORDINARY_ROWS = {
    "ids": lambda f: [["name", *f], *zip(SAMPLE_IDS, *f.T.to_numpy().tolist(), strict=True)],
    "units": lambda f: [
        ["name", *f],
        ["unit", *["mg", "g", "mg"] * 5],
        *zip(SAMPLE_IDS, *f.T.to_numpy().tolist(), strict=True),
    ],
    "time": lambda f: [["t", *f], *zip(np.arange(12) / 2, *f.T.to_numpy().tolist(), strict=True)],
    "years": lambda f: [
        ["year", *f],
        *zip(range(1990, 2002), *(f - f.mean()).T.to_numpy(), strict=True),
    ],
}


def test_spectra_sorted_by_their_first_column_are_not_transposed(spectra, read_data):
    data = read_data(spectra.sort_values("1800.5") + 5, None, require_labels=False, keep="1800.5")
    assert data.X.shape == spectra.shape


@pytest.mark.parametrize("make_rows", ORDINARY_ROWS.values(), ids=ORDINARY_ROWS)
def test_ordinary_unlabeled_table_is_not_transposed(make_rows, features, read_data):
    data = read_data(format_text(make_rows(features)), None, require_labels=False)
    assert data.X[features.columns].shape == features.shape


def make_geo_rows(features, *characteristics):
    return [
        ["!Series_title", "A study, with commas"],
        [],
        ["!Sample_title", *(f"patient {i}" for i in range(12))],
        ["!Sample_source_name_ch1", *["blood"] * 6, *["skin"] * 6],
        *(["!Sample_characteristics_ch1", *row] for row in characteristics),
        ["!series_matrix_table_begin"],
        ["ID_REF", *SAMPLE_IDS],
        *get_feature_rows(features),
        ["!series_matrix_table_end"],
    ]


@parametrize_formats
def test_geo_labels_come_from_the_characteristics(formatter, features, read_data, write_data):
    ages = [f"age: {age}" for age in range(40, 52)]
    states = [f"disease state: {label}" for label in LABELS]
    ages[3], states[3] = states[3], ""  # GEO shifts the values of a sample that lacks one
    content = formatter(make_geo_rows(features, ["tissue: liver"] * 12, ages, states))
    assert_features_equal(data := read_data(content, None), features)
    assert data.ids.iloc[:, 0].tolist() == SAMPLE_IDS
    assert_features_equal(*read_batches(write_data(content), data.schema), features)


def test_geo_with_several_characteristics_needs_a_target(features, read_data):
    sexes = [f"sex: {sex}" for sex in "ffm" * 4]
    content = format_text(make_geo_rows(features, sexes, [f"state: {s}" for s in LABELS]), "\t")
    with pytest.raises(ValueError, match=r"Set target.*'sex', 'state'"):
        read_data(content, None)
    assert_features_equal(read_data(content, "state"), features)
    assert read_data(content, "source_name_ch1").y[[0, -1]].tolist() == ["blood", "skin"]
    assert read_data(content, "state", keep="sex").X.shape == (12, 16)


def test_geo_without_measurements_raises(features, read_data):
    with pytest.raises(ValueError, match="holds no measurements"):
        read_data(format_text(make_geo_rows(features.iloc[:, :0]), "\t"), None)


def test_command_fits_and_predicts_samples_in_columns(features, write_data, tmp_path):
    features["acid a"] += [40, 0] * 6
    rows = [["Sample", *SAMPLE_IDS], ["Label", *LABELS], *get_feature_rows(features)]
    path, model, output = (
        str(write_data(format_text(rows))),
        tmp_path / "m.separa",
        tmp_path / "p.csv",
    )
    options = ["--classifier", "gaussian", "--select", "fisher"]
    assert not run(["fit", path, *options, "-o", str(model)])
    assert not run(["predict", str(model), path, "-o", str(output)])
    predictions = pd.read_csv(output)
    assert predictions["Sample"].tolist() == SAMPLE_IDS
    assert predictions["prediction"].tolist() == LABELS


SIDE_NAMES = ["Left area", "Left width", "Right area", "Right width"]
LEAVES = ["area", "width"] * 2
HEADERS = {
    "spans": ([["", "Left", "", "Right", ""], ["kind", *LEAVES]], SIDE_NAMES),
    "repeats": ([["", "Left", "Left", "Right", "Right"], ["kind", *LEAVES]], SIDE_NAMES),
    "target above": ([["kind", "Left", "", "Right", ""], ["", *LEAVES]], SIDE_NAMES),
    "units": (
        [["", "Left", "", "Right", ""], ["kind", *LEAVES], ["", "mm2", "mm", "mm2", "mm"]],
        SIDE_NAMES,
    ),
    "three rows": (
        [["", "Mon", "", "Tue", ""], ["", "L", "R", "L", "R"], ["kind", *["area"] * 4]],
        ["Mon L area", "Mon R area", "Tue L area", "Tue R area"],
    ),
    "numbers": (
        [["", "UV", "", "IR", ""], ["kind", 1, 2, 1, 2]],
        ["UV 1", "UV 2", "IR 1", "IR 2"],
    ),
    "unequal groups": (
        [["", "Left", "", "Right", ""], ["kind", "area", "width", "area", "depth"]],
        [*SIDE_NAMES[:3], "Right depth"],
    ),
    "distinct names": ([["", "Left", "", "Right", ""], ["kind", *"abcd"]], [*"abcd"]),
    "title only": (
        [["", "Results", "", "", ""], ["kind", *LEAVES]],
        ["area", "width", "area (2)", "width (2)"],
    ),
}


@pytest.fixture
def data_rows(features):
    pairs = zip(LABELS, features.to_numpy().tolist(), strict=True)
    return [[label, *row[:4]] for label, row in pairs]


@parametrize_formats
@pytest.mark.parametrize(("header", "names"), HEADERS.values(), ids=HEADERS)
def test_multirow_header_is_joined(formatter, header, names, data_rows, features, read_data):
    data = read_data(formatter([*header, *data_rows]))
    assert_features_equal(data, features.iloc[:, :4].set_axis(names, axis=1))


def test_labels_after_the_last_group_keep_their_name(data_rows, read_data):
    rows = [[*row[1:], row[0]] for row in [*HEADERS["spans"][0], *data_rows]]
    data = read_data(format_text(rows), None)
    assert (data.schema.features, data.schema.target) == (SIDE_NAMES, "kind")


def test_swapped_column_groups_are_matched_by_name(data_rows, read_data, write_data):
    rows = [*HEADERS["spans"][0], *data_rows]
    data = read_data(format_text(rows))
    swapped = format_text([[row[0], *row[3:], *row[1:3]] for row in rows])
    assert_features_equal(*read_batches(write_data(swapped), data.schema), data.X)
    path = write_data(format_text([row[:3] for row in rows]))
    [batch] = read_batches(path, Schema(SIDE_NAMES[:2]))
    assert_features_equal(batch, data.X.iloc[:, :2], None)


def test_model_with_numbered_duplicates_reads_the_lower_row(data_rows, features, write_data):
    schema = Schema(["area", "width", "area (2)", "width (2)"], target="kind")
    [batch] = read_batches(write_data(format_text([*HEADERS["spans"][0], *data_rows])), schema)
    np.testing.assert_array_equal(batch.X, features.iloc[:, :4])


def test_merged_header_cells_are_joined(data_rows, read_data):
    content = format_xlsx([*HEADERS["target above"][0], *data_rows], ["A1:A2", "B1:C1", "D1:E1"])
    assert read_data(content).X.columns.tolist() == SIDE_NAMES


@pytest.mark.parametrize("method", ["to_csv", "to_excel"])
@pytest.mark.parametrize("index", [None, pd.Index(SAMPLE_IDS, name="sample")])
@pytest.mark.parametrize("target", [("kind", ""), ("meta", "kind")])
def test_pandas_multiindex_header_is_joined(method, index, target, features, read_data):
    columns = pd.MultiIndex.from_product([["Left", "Right"], ["area", "width"]])
    frame, file = pd.DataFrame(features.to_numpy()[:, :4], index, columns), io.BytesIO()
    frame[target] = LABELS
    getattr(frame, method)(file)
    data = read_data(file.getvalue())
    assert_features_equal(data, features.iloc[:, :4].set_axis(SIDE_NAMES, axis=1))
    assert "without a label" not in " ".join(data.notes)


ORANGE_HEADERS = {
    "letters": [["kind", *"abcd", "dose"], [*"dccccd"], ["class", "", "", "meta", "i", ""]],
    "words": [
        ["kind", *"abcd", "dose"],
        ["case control", "Continuous", "continuous", "continuous", "continuous", "discrete"],
        ["Class", "unit=mm", "", "meta", "weight", ""],
    ],
    "prefixes": [["cD#kind", "C#a", "b", "mC#c", "i#d", "D#dose"]],
}


@parametrize_formats
@pytest.mark.parametrize("header", ORANGE_HEADERS.values(), ids=ORANGE_HEADERS)
def test_orange_roles_are_applied(formatter, header, data_rows, features, read_data):
    rows = [[*row, i % 3] for i, row in enumerate(data_rows)]
    data = read_data(formatter([*header, *rows]), None)
    assert data.y.tolist() == LABELS
    assert data.X.columns.tolist() == ["a", "b", "dose"]
    assert data.schema.categorical == ["dose"]
    np.testing.assert_array_equal(data.X[["a", "b"]], features.iloc[:, :2])


def test_orange_header_is_detected_without_flags(data_rows, read_data):
    data = read_data(format_text([["kind", *"abcd"], [*"dcccc"], [""] * 5, *data_rows], "\t"))
    assert data.y.tolist() == LABELS


def test_rows_of_letters_are_not_an_orange_header(read_data):
    rows = [["x", "y", "kind"], *[[*"cdd"], [*"mcc"], [*"dsc"], [*"cmd"]] * 3]
    assert len(read_data(format_text(rows)).y) == 12
