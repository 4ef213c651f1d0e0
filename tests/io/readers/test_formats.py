"""The same table in every format."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

from separa import read_dataset
from separa.io.readers.dataset import read_batches


def serialize(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def make_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def make_arff(table):
    attributes = "".join(f"@attribute {name} numeric\n" for name in table.columns[:3])
    header = f"% insects, 1, 2, 3, 4\n@RELATION r\n{attributes}@attribute kind {{ant, bee, fly}}\n"
    return header + "@data\n" + table.to_csv(index=False, header=False)


def make_sparse_arff(table):
    header = make_arff(table[:0])
    rows = [[f"{j} {v}" for j, v in enumerate(row) if v not in (0, "ant")] for row in table.values]
    return header + "".join("{" + ", ".join(row) + "}\n" for row in rows)


def make_ods(table):
    def format_cell(value):
        kind = "string" if isinstance(value, str) else "float"
        stored = f'office:value="{value}"' * (kind == "float")
        shown = f"<text:p>{value}</text:p>"
        return f'<table:table-cell office:value-type="{kind}" {stored}>{shown}</table:table-cell>'

    rows = "".join(
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>"
        for row in [table.columns, *table.values]
    )
    # LibreOffice pads a sheet to its last row.
    rows += '<table:table-row table:number-rows-repeated="1048000"></table:table-row>'
    sheet = f'<table:table table:name="May">{rows}</table:table>'
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return make_zip({"mimetype": kind, "META-INF/manifest.xml": "", "content.xml": sheet})


def make_npz(table, save=np.savez):
    X, y = table.iloc[:, :3].to_numpy(), table["kind"].to_numpy(str)
    return serialize(save, X=X, y=y, feature_names=table.columns[:3].to_numpy(str))


SERIALIZERS = {
    "csv": lambda t: t.to_csv(index=False),
    "tsv": lambda t: t.to_csv(index=False, sep="\t"),
    "aligned": lambda t: t.to_string(index=False),
    "gzip": lambda t: gzip.compress(t.to_csv(index=False).encode()),
    "bzip2": lambda t: bz2.compress(t.to_csv(index=False).encode()),
    "xz": lambda t: lzma.compress(t.to_csv(index=False).encode()),
    "ods": make_ods,
    "sparse arff": make_sparse_arff,
    "a variable for each column": lambda t: serialize(savemat, {c: t[c].tolist() for c in t}),
    "zip": lambda t: make_zip({"t.csv": t.to_csv(index=False), "__MACOSX/._t.csv": "x"}),
    "xlsx": lambda t: serialize(t.to_excel, index=False),
    "parquet": lambda t: t.to_parquet(),
    "parquet with an index": lambda t: t.set_axis(t.index * 7 % 31).to_parquet(index=True),
    "arff": make_arff,
    "gzipped arff": lambda t: gzip.compress(make_arff(t).encode()),
    "npz": make_npz,
    "compressed npz": lambda t: make_npz(t, np.savez_compressed),
    "npy records": lambda t: serialize(np.save, t.to_records(False, column_dtypes={"kind": "U3"})),
}
parametrize_formats = pytest.mark.parametrize("format_name", SERIALIZERS)


@parametrize_formats
def test_format_is_detected_from_content(format_name, table, read_data, assert_same_data):
    assert_same_data(read_data(SERIALIZERS[format_name](table), None))


@parametrize_formats
def test_csv_schema_reads_every_format(format_name, table, read_data, write_data, assert_same_data):
    path = write_data(SERIALIZERS[format_name](table), "new")
    [batch] = read_batches(path, read_data(table).schema)
    assert_same_data(batch)


@pytest.mark.parametrize("format_name", ["csv", "gzip", "xlsx", "parquet", "npz"])
def test_standard_input_is_read(format_name, table, write_data, assert_same_data, monkeypatch):
    content = write_data(SERIALIZERS[format_name](table)).read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert_same_data(read_dataset("-"))


@pytest.mark.parametrize(
    "format_name", ["gzip", "xz", "zip", "xlsx", "parquet", "npz", "npy records", "mat"]
)
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_truncated_file_raises(format_name, fraction, table, read_data):
    arrays = {"X": np.ones((30, 9)), "y": table.legs}
    content = SERIALIZERS.get(format_name, lambda _: serialize(savemat, arrays))(table)
    with pytest.raises(ValueError, match="corrupt"):
        read_data(content[: int(fraction * len(content))], None)


def test_npy_is_a_table_without_a_header(table, read_data):
    numbers = table.assign(kind=np.repeat([0, 1, 2], 10)).to_numpy().astype(">f8")
    data = read_data(serialize(np.save, numbers), "last")
    np.testing.assert_array_equal(data.X, numbers[:, :3])
    assert data.y[::10].tolist() == ["0", "1", "2"]


def test_npz_class_names_and_divisor_are_applied(read_data):
    arrays = {"X": [[10, 20], [30, 45]], "y": [1, 0], "class_names": ["a", "b"], "divisor": 10}
    data = read_data(serialize(np.savez, **arrays), None)
    assert data.X.to_numpy().tolist() == [[1, 2], [3, 4.5]]
    assert data.y.tolist() == ["b", "a"]


@pytest.mark.parametrize("save", [np.save, lambda file, X: np.savez(file, X=X)])
def test_pickled_arrays_are_not_loaded(save, read_data):
    with pytest.raises(ValueError, match="Python objects"):
        read_data(serialize(save, np.full((2, 2), None)), None)


def test_two_unnamed_matrices_are_ambiguous(read_data):
    with pytest.raises(ValueError, match="which of 'a', 'b'"):
        read_data(serialize(np.savez, a=np.eye(3), b=np.eye(3)), None)


@pytest.mark.parametrize("keys", [("X", "Y"), ("fea", "gnd"), ("spectra", "kind")])
@pytest.mark.parametrize("convert", [np.asarray, np.transpose, sparse.csc_array])
def test_matlab_arrays_are_read(keys, convert, table, read_data, assert_same_data):
    arrays = convert(table.iloc[:, :3].to_numpy()), table["kind"].to_numpy(object)[:, None]
    content = serialize(savemat, dict(zip(keys, arrays, strict=True)))
    assert_same_data(read_data(content, "kind" if "kind" in keys else None), names=None)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_is_read_with_either_index_base(zero_based, table, read_data):
    X, file = table.iloc[:, :3].to_numpy(), io.BytesIO()
    dump_svmlight_file(X, np.repeat([-1, 1], 15), file, zero_based=zero_based, comment="made")
    data = read_data(file.getvalue(), None)
    np.testing.assert_allclose(data.X, X, rtol=1e-15)
    assert data.y[::15].tolist() == ["-1", "1"]


def test_libsvm_indices_agree_between_files(read_data, write_data):
    schema = read_data("+1 1:1 3:2\n-1 2:5\n", None).schema
    [batch] = read_batches(write_data("+1 2:7\n"), schema)
    assert batch.X.to_numpy().tolist() == [[0, 7, 0]]
    assert batch.y.tolist() == ["+1"]


def test_arff_parses_categories_missing_values_and_unicode(read_data):
    header = "@relation r\n@attribute 'top speed' real\n"
    header += "@attribute 颜色 {红,'蓝 色'}\n@attribute c {1,2}\n"
    data = read_data(header + "@data\n1.5,红,1\n?, '蓝 色', 2\n3,?,2\n4,红,?\n", None)
    np.testing.assert_array_equal(data.X["top speed"], [1.5, np.nan, 3])
    assert data.X["颜色"].tolist()[:2] == ["红", "蓝 色"]
    assert data.X["颜色"].isna().tolist() == [False, False, True]
    assert data.y.tolist() == ["1", "2", "2"]


@pytest.mark.parametrize(
    "row", ["1,2,3x,ant", "1,2,3,wasp", "1,2,3", "1,2,3,ant,bee", "{4 1}", "{0 1, 2}"]
)
def test_invalid_arff_row_error_names_the_row(row, table, read_data):
    with pytest.raises(ValueError, match=r"Row 38\b"):
        read_data(make_arff(table) + row + "\n1,2,3,ant\n", None)


def test_arff_parses_quotes_and_dates(read_data):
    header = """@relation r\n@attribute on date "yyyy-MM-dd HH:mm"\n@attribute x real
        @attribute class {'it\\'s, 5%', ~20}\n@data\n"""
    rows = '"2024-01-31 10:00",1,~20\n"2024-02-01 09:30",2,"it\'s, 5%"\n'
    data = read_data(header.replace("  ", "") + rows, None)
    assert data.y.tolist() == ["~20", "it's, 5%"]
    assert data.schema.features == ["x"]


def test_sheet_is_detected_or_selected(table, write_data, assert_same_data):
    with pd.ExcelWriter(path := write_data(b"", "book.xlsx")) as book:
        pd.DataFrame({"Read me": ["Measured in May"]}).to_excel(book, sheet_name="Notes")
        table.to_excel(book, sheet_name="May", index=False, startrow=2, startcol=1)
        table[:20].to_excel(book, sheet_name="June", index=False)
    assert_same_data(data := read_dataset(path, "kind"))
    assert data.rows[0] == 4
    assert "Read sheet 'May'" in " ".join(data.notes)
    assert [len(read_dataset(path, sheet=sheet).y) for sheet in ("june", 3)] == [20, 20]
    with pytest.raises(ValueError, match="one of 'Notes', 'May', 'June'"):
        read_dataset(path, sheet="July")


def test_merged_labels_are_filled_despite_distant_style(table, read_data, assert_same_data):
    book = openpyxl.load_workbook(io.BytesIO(SERIALIZERS["xlsx"](table)))
    for first_row in (2, 12, 22):
        book.active.merge_cells(f"D{first_row}:D{first_row + 9}")
    book.active["XFD1000000"].number_format = "0.00"
    assert_same_data(read_data(serialize(book.save)))


def test_text_numbers_in_a_sheet_are_parsed(table, read_data, assert_same_data):
    mixed = table.astype({"length": object})
    mixed.loc[::2, "length"] = [f" {value}".replace(".", ",") for value in table["length"][::2]]
    assert_same_data(read_data(serialize(mixed.to_excel, index=False)))


def test_long_parquet_ids_are_exact_with_missing_values(table, read_data):
    ids = pd.array([None, *range(2**60 + 1, 2**60 + 30)], dtype="Int64")
    data = read_data(table.assign(tag=ids).to_parquet(), id="tag")
    assert data.ids["tag"][:2].tolist() == ["", str(2**60 + 1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda t: t.to_json(orient="records"), "JSON"),
        (lambda t: t.to_html(), "HTML"),
        (lambda t: make_zip({"a.csv": "1", "b.csv": "2"}), "'a.csv', 'b.csv'"),
        (lambda t: t.assign(legs=[[1]] * 30).to_parquet(), "'legs' holds lists"),
        (lambda t: "", "empty"),
        (lambda t: t[:0], "no rows"),
    ],
)
def test_unsupported_content_raises(make, message, table, read_data):
    with pytest.raises(ValueError, match=message):
        read_data(make(table))


def test_xls_merged_labels_are_filled():
    data = read_dataset(Path(__file__).with_name("merged_labels.xls"), "kind")
    assert data.X["length"].tolist() == [1.5, 2.25, 7, 6.5]
    assert data.y.tolist() == ["ant", "ant", "01", "01"]


def test_arff_parses_strings_weights_and_spaces(read_data):
    header = "@relation r\n@attribute id string\n@attribute x real\n@attribute c{a,b}\n@data\n"
    data = read_data(header + "'x, 1',1,a,{2}\n007 2 b % checked\n", None)
    assert data.ids["id"].tolist() == ["x, 1", "007"]
    assert data.X["x"].tolist() == [1, 2]
    assert "The sample weights in the file are ignored." in data.notes


def test_leading_row_number_of_matrix_is_excluded(table, read_data, write_data, assert_same_data):
    X = table.iloc[:, :3].reset_index().to_numpy()
    content = serialize(np.savez, X=X, y=table["kind"].to_numpy(str))
    assert_same_data(data := read_data(content, None), names=None)
    assert_same_data(*read_batches(write_data(content), data.schema), names=None)


def test_one_hot_labels_and_train_arrays_are_read(read_data):
    X, one_hot = np.arange(10.0).reshape(5, 2) ** 2, np.eye(3)[[2, 0, 1, 1, 0]]
    for content in (
        serialize(savemat, {"inputs": X.T, "targets": one_hot.T}),
        serialize(np.savez, x_train=X, y_train=one_hot, x_test=X[:2], y_test=one_hot[:2]),
    ):
        data = read_data(content, None)
        np.testing.assert_array_equal(data.X, X)
        assert data.y.tolist() == list("20110")
    with pytest.raises(ValueError, match="a single 1"):
        read_data(serialize(np.savez, X=X, y=1 - one_hot), None)
