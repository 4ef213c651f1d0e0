"""Column roles, value parsing and the notes that describe them."""

import numpy as np
import pandas as pd
import pytest

from separa.io.readers.dataset import read_batches, read_test_set


def set_values(table, column, values):
    table = table.astype({column: object})
    table.loc[list(values), column] = list(values.values())
    return table


def test_notes_describe_the_table(table, read_data):
    table = set_values(table, "mass", {0: "?", 1: "NA", 2: ""})
    table = set_values(table, "kind", {4: "", 29: "?"})
    data = read_data("Insects\n" + table.assign(site=["north", "south"] * 15, wet="").to_csv())
    assert data.notes == [
        "Read 28 rows and 4 features.",
        "3 classes in 'kind': 'ant' (9), 'bee' (10), 'fly' (9).",
        "Categorical: 'site'.",
        "Skipped 1 row above the data: 1.",
        "Dropped 2 rows without a label: 7, 32.",
        "Excluded 'Unnamed: 0' from the features: its name and values are those of an identifier. "
        "Pass keep='Unnamed: 0' to include it.",
        "Dropped 1 empty column: 'wet'.",
        "3 missing values in 'mass', to be imputed from the training data.",
    ]
    assert data.X["mass"].isna().tolist() == [True] * 3 + [False] * 25
    assert data.rows[:5].tolist() == [3, 4, 5, 6, 8]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("#DIV/0!", np.nan),
        ("-", np.nan),
        ("−2.5", -2.5),
        ("(3)", -3),
        ("12%", 0.12),
        ("$4", 4),
        ("0.15D+02", 15),
    ],
)
def test_number_formats_are_parsed(text, value, table, read_data):
    np.testing.assert_equal(read_data(set_values(table, "length", {6: text})).X["length"][6], value)


@pytest.mark.parametrize("column", ["length", "legs"])
@pytest.mark.parametrize("rows", [[0], [29], [6, 7]])
@pytest.mark.parametrize("typo", ["5.O1", "l", "5..1", "<0.1 mm", "4 mm", "inf"])
def test_typo_error_names_row_and_column(column, rows, typo, table, read_data):
    with pytest.raises(ValueError, match=f"Row {rows[0] + 2}, column '{column}'"):
        read_data(set_values(table, column, dict.fromkeys(rows, typo)))


def test_typo_in_first_row_is_not_a_header(table, read_data):
    with pytest.raises(ValueError, match="Row 1, column 'column 1'"):
        read_data(
            set_values(table, "length", {0: "5.O1"}).to_csv(index=False, header=False), "last"
        )


def test_categorical_columns_are_detected_or_declared(table, read_data):
    table = table.assign(doors=["2", "3", "5more"] * 10, wet=[True, False] * 15, lot="007")
    data = read_data(table, categorical=["legs", "lot"])
    assert data.schema.categorical == ["legs", "doors", "wet", "lot"]
    assert data.X["lot"][0] == "007"


SHUFFLED = np.random.default_rng(1).permutation(30)
IDENTIFIERS = {
    "n": np.arange(1, 31),
    "countdown": np.arange(30, 0, -1),
    "shuffled": SHUFFLED,
    "ring": 100 * np.repeat([1, 2, 3], 10) + np.tile(np.arange(10), 3),
    "accession": 70_000 + np.cumsum(1 + SHUFFLED),
    "SampleID": SHUFFLED * 37,
    "样本编号": SHUFFLED * 37,
    "tag": [f"S-{n}" for n in SHUFFLED],
    "when": np.repeat(["3 Jan 2024", "4/1/24", "2024-02-05"], 10),
    "Date": np.repeat([20240103, 20240104, 20240207], 10),
    "time (s)": np.arange(30) / 4,
    "some lost, shuffled": np.delete(np.arange(500, 536), [3, 9, 10, 20, 21, 30])[SHUFFLED],
    "in triplicate": np.arange(30) // 3,
    "mouse": [f"M{n // 2}" for n in range(30)],
    "acquired": np.repeat([20240103, 20240104, 20240207], 10),
    "s": np.arange(30) / 4 + SHUFFLED / 9000,
    "epoch": 1.7e9 + np.cumsum(SHUFFLED + 0.25),
    "Zeit [s]": np.cumsum(SHUFFLED + 0.25),
    "remarks": [""] * 27 + ["torn wing"] * 3,
}


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_identifier_is_excluded_unless_kept(name, table, read_data, assert_same_data):
    table = table.assign(**{name: IDENTIFIERS[name]})
    assert_same_data(data := read_data(table))
    assert f"Excluded {name!r}" in " ".join(data.notes)
    assert name in read_data(table, keep=name).X


@pytest.mark.parametrize("n_rows", [12, 60, 1000])
def test_integer_features_are_kept(n_rows, rng, read_data):
    classes = np.sort(rng.integers(3, size=n_rows))
    measurements = {
        "age": rng.integers(18, 90, n_rows),
        "grade": 2 * classes + np.arange(n_rows) % 2,
        "year": np.sort(rng.integers(2015, 2020, n_rows)),
        "area": rng.normal(50_000 + 9_000 * classes, 4_000).astype(int),
        "income": rng.lognormal(12, 1, n_rows).astype(int),
        "distinct": rng.choice(100 * n_rows, n_rows, replace=False),
        "NO": rng.normal(40, 9, n_rows).round(2),
        "refractive index": rng.integers(150, 160, n_rows),
        "T (K)": np.sort(rng.normal(300, 20, n_rows)).round(2),
        "time (h)": 1 + np.arange(n_rows) * 4 // n_rows,
        "purpose": [f"A{n % 9}" for n in rng.permutation(n_rows)] if n_rows > 12 else "A1",
        "acid": rng.integers(500, size=n_rows),
    }
    data = read_data(pd.DataFrame({**measurements, "kind": classes}))
    assert data.schema.features == list(measurements)


def test_serial_numbers_are_excluded_without_a_header(table, read_data, rng, assert_same_data):
    table = table.set_axis(rng.integers(10**6, 10**7, 30))
    assert_same_data(read_data(table.to_csv(header=False), "last"), names=None)


def test_explicit_roles_are_applied(table, read_data, write_data):
    table = table.assign(tube=[f"{n % 4:03}" for n in range(30)], day=list("mtw") * 10)
    data = read_data(table, 4, id="TUBE", group="day", ignore=["first", "legs"])
    assert data.schema.features == ["mass"]
    assert data.groups.tolist() == table["day"].tolist()
    test_set = read_test_set(write_data(table[::-1]), data.schema)
    assert test_set.ids["tube"].tolist() == table["tube"][::-1].tolist()
    assert test_set.groups.tolist() == table["day"][::-1].tolist()


def test_repeated_ids_define_groups(table, read_data):
    table = table.assign(patient_id=["", "", *(f"p{n // 2}" for n in range(28))])
    assert len(set(read_data(table).groups)) == 2 + 14
    assert read_data(table, ignore="patient_id").groups is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "kinds"}, "Did you mean 'kind'"),
        ({"target": 5}, "from 1 to 4"),
        ({"ignore": "kind"}, "both the target"),
        ({"ignore": [1, 2, 3]}, "no feature"),
        ({"encoding": "klingon"}, "not a known encoding"),
        ({"separator": "::"}, "one character"),
        ({"header": 99}, "header=99 is out of range"),
    ],
)
def test_invalid_argument_raises(options, message, table, read_data):
    with pytest.raises(ValueError, match=message):
        read_data(table, **options)


def test_numeric_target_is_not_inferred(table, read_data):
    numeric = table.assign(kind=np.repeat([1, 2, 3], 10))
    with pytest.raises(ValueError, match="Set target to"):
        read_data(numeric, None)
    assert read_data(numeric, None, require_labels=False).y is None
    assert read_data(numeric.rename(columns={"kind": "Class"}), None).schema.target == "Class"


@pytest.mark.parametrize(
    "classes",
    [["01", "02", "1"], ["NA", "None", "EU"], ["-1", "+1", "0"], ["0.5", "1.0", "1.50"], "aA#"],
)
def test_labels_are_preserved_verbatim(classes, table, read_data):
    labels = np.repeat(list(classes), 10).tolist()
    assert read_data(table.assign(kind=labels)).y.tolist() == labels


@pytest.mark.parametrize(("classes", "token"), [([1, 2], "NA"), (["a", "b"], "nan")])
def test_missing_label_token_is_not_a_class(classes, token, table, read_data):
    assert len(read_data(table.assign(kind=[token, token, *classes * 14])).y) == 28


def test_labels_given_once_per_block_raise(table, read_data):
    with pytest.raises(ValueError, match="in every row"):
        read_data(table.assign(kind=table["kind"].mask(table["kind"].duplicated())))


def test_continuous_target_raises(table, read_data, rng):
    for values in (table["length"], rng.integers(100, 900, 30)):
        with pytest.raises(ValueError, match="continuous"):
            read_data(table.assign(kind=values))
    with pytest.raises(ValueError, match="identifiers"):
        read_data(table.assign(kind=IDENTIFIERS["tag"]))
    assert len(read_data(table.assign(kind=table["length"]), categorical="kind").y) == 30
    many = pd.concat([table] * 4).assign(kind=np.arange(120) // 3)
    assert len(set(read_data(many).y)) == 40


def test_prediction_columns_are_matched_by_name(table, read_data, write_data, assert_same_data):
    schema = read_data(table.rename(columns={"mass": "body-mass"})).schema
    new = table.set_axis(["LENGTH ", "Body mass", "legs", "kind"], axis=1).assign(extra=1)
    [batch] = read_batches(write_data(new.iloc[:, ::-1]), schema)
    assert_same_data(batch, names=schema.features)
    assert "The model does not use 'extra'." in batch.notes
    with pytest.raises(ValueError, match="lacks: 'legs'"):
        list(read_batches(write_data(new.drop(columns="legs")), schema))


@pytest.mark.parametrize("columns", [slice(None), [0, 2, 3, 4], [2, 3, 4]])
@pytest.mark.parametrize("n_rows", [1, 30])
def test_headerless_columns_are_matched_by_position(columns, n_rows, table, read_data, write_data):
    table = table.assign(id=range(30))[["id", "kind", "length", "mass", "legs"]]
    new = table.iloc[:n_rows, columns].to_csv(index=False, header=False)
    [batch] = read_batches(write_data(new, "new"), read_data(table).schema)
    np.testing.assert_array_equal(batch.X, table.iloc[:n_rows, 2:])


def test_unlabeled_rows_are_kept_in_batches_and_dropped_from_test_set(table, read_data, write_data):
    schema = read_data(table).schema
    [batch] = read_batches(path := write_data(set_values(table, "kind", {0: "", 1: "ANT"})), schema)
    assert batch.y[:2].tolist() == [None, "ant"]
    assert [len(batch.X), len(read_test_set(path, schema).X)] == [30, 29]
    with pytest.raises(ValueError, match="lacks the labels"):
        read_test_set(write_data(table.iloc[:, :3]), schema)


def test_last_skips_empty_column_with_a_note(table, read_data):
    data = read_data(table.assign(spare="").to_csv(index=False, header=False), "last")
    assert "target='last' is 'column 4': empty columns are not counted." in data.notes


def test_durations_are_converted_to_seconds(table, read_data):
    data = read_data(table.assign(legs=pd.to_timedelta(table["legs"], "min")).to_parquet())
    assert data.X["legs"].tolist() == (60 * table["legs"]).tolist()


@pytest.mark.parametrize(
    ("trained_with", "row", "mass"),
    [(",", "5\t2,300\t4", 2.3), (".", '5,"2,300",4', 2300), (".", "5;2.300;4", 2.3)],
)
def test_one_row_uses_training_decimal(trained_with, row, mass, table, read_data, write_data):
    schema = read_data(table.to_csv(index=False, sep=";", decimal=trained_with)).schema
    [batch] = read_batches(write_data(row), schema)
    assert batch.X["mass"].tolist() == [mass]


@pytest.mark.parametrize("separator", ";\t")
def test_point_after_training_decimal_comma_raises(separator, table, read_data, write_data):
    schema = read_data(table.to_csv(index=False, sep=separator, decimal=",")).schema
    with pytest.raises(ValueError, match=r"'2\.300' may have a decimal point or a thousands"):
        list(read_batches(write_data(separator.join(["5", "2.300", "4"])), schema))


def test_single_column_parses_decimal_commas(table, read_data, write_data):
    schema = read_data(table[["length", "kind"]]).schema
    [batch] = read_batches(write_data("length\n5,1\n6\n7,25\n", "new"), schema)
    assert batch.X["length"].tolist() == [5.1, 6, 7.25]


def test_leading_id_in_headerless_file_raises(table, read_data, write_data):
    with pytest.raises(ValueError, match=r"column 4 holds the labels, but .* not classes"):
        list(
            read_batches(
                write_data(table.iloc[:, :3].to_csv(header=False), "new"), read_data(table).schema
            )
        )


def test_skipped_prediction_rows_are_noted(table, read_data, write_data):
    schema, rows = read_data(table).schema, "length,mass,legs\n5,900,4\n,,\n\n6,800,2\n,,\n"
    [batch] = read_batches(write_data(rows), schema)
    assert batch.notes[1].startswith("No line is written for 2 rows without data, from row 3.")


def test_numbered_category_that_determines_class_is_kept(read_data):
    alloys = np.arange(200) % 10
    data = read_data(pd.DataFrame({"alloy": [f"A{n}" for n in alloys], "kind": alloys % 2}))
    assert data.schema.features == ["alloy"]
