"""Metadata, quoting and conventions of the individual table formats."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import savemat

from separa import read_dataset
from separa.io.readers import sources
from separa.io.readers.dataset import read_batches
from separa.io.readers.table import ReaderOptions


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


def make_workbook(table):
    return openpyxl.load_workbook(io.BytesIO(serialize(table.to_excel, index=False)))


def test_hidden_rows_and_columns_are_skipped_with_a_note(table, read_data):
    book = make_workbook(table)
    for number in (3, 4, 31):
        book.active.row_dimensions[number].hidden = True
    book.active.column_dimensions.group("A", "B", hidden=True)
    data = read_data(serialize(book.save))
    assert data.X.to_dict("list") == {"legs": table["legs"].drop([1, 2, 29]).tolist()}
    assert data.rows[:2].tolist() == [2, 5]
    assert "3 hidden rows: 3, 4, 31" in " ".join(data.notes)
    assert "2 hidden columns: 'length', 'mass'" in " ".join(data.notes)
    assert read_data(serialize(book.save), keep="mass").X.columns.tolist() == ["mass", "legs"]


def test_header_is_found_above_many_hidden_rows(table, read_data, assert_same_data):
    book = make_workbook(pd.concat([table] * 21))
    book.active.row_dimensions.group(2, 601, hidden=True)
    assert_same_data(read_data(serialize(book.save)))


def test_hidden_sheet_is_read_only_on_request(table, read_data, assert_same_data):
    book = make_workbook(table)
    book.copy_worksheet(book.active).title = "Current"
    book.active.delete_rows(2, 5)
    book.active.sheet_state, book.active = "hidden", 1
    assert_same_data(data := read_data(serialize(book.save)))
    assert "Hidden: 'Sheet1'" in " ".join(data.notes)
    assert len(read_data(serialize(book.save), sheet=1).y) == 25


def test_xls_hidden_cells_are_skipped():
    data = read_dataset(Path(__file__).with_name("hidden_cells.xls"), "kind")
    assert data.X.to_dict("list") == {"length": [1.5, 2.5, 0.5]}


def test_ods_merged_cells_are_filled_and_hidden_cells_skipped(read_data):
    def format_cell(value, attributes=""):
        kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        text = f"<text:p>{value}</text:p>"
        return f"<table:table-cell office:value-type={kind} {attributes}>{text}</table:table-cell>"

    def format_row(first_cell, *values, attributes=""):
        cells = first_cell + "".join(map(format_cell, values))
        return f"<table:table-row {attributes}>{cells}</table:table-row>"

    hidden, merged = 'table:visibility="collapse"', 'table:number-rows-spanned="2"'
    rows = [
        f'<table:table-column table:number-columns-repeated="2"/><table:table-column {hidden}/>',
        format_row(format_cell("kind"), "length", "draft"),
        format_row(format_cell("ant", merged), 1.5, 7),
        format_row("<table:covered-table-cell/>", 2.5, 3),
        format_row(format_cell("fly"), 9.5, 1, attributes=hidden),
        format_row(format_cell("bee"), 0.5, 4),
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    sheet = f'<table:table table:name="May">{"".join(rows)}</table:table>'
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "",
        "content.xml": f"<office:document-content {namespaces}>{sheet}</office:document-content>",
    }
    data = read_data(make_zip(members))
    assert data.X.to_dict("list") == {"length": [1.5, 2.5, 0.5]}
    assert data.y.tolist() == ["ant", "ant", "bee"]


@pytest.mark.parametrize("separator", ",;\t ")
def test_single_quoted_fields_are_unquoted(separator, read_data):
    labels = [r"'north, it\'s; up'", "'a \"b\"'", "O'Brien", "\"'x'\""] * 3
    rows = [
        ['"size"', "'top speed'", "kind"],
        *([f"{i % 5}.5", "2", x] for i, x in enumerate(labels)),
    ]
    data = read_data("\n".join(map(separator.join, rows)))
    assert data.y[:3].tolist() == ["north, it's; up", 'a "b"', "O'Brien"]
    assert data.X.columns.tolist() == ["size", "top speed"]


def test_apostrophes_are_not_quotes(table, read_data):
    labels = ["'t Zand", "5'", "3'UTR"] * 10
    assert read_data(table.assign(kind=labels)).y.tolist() == labels


def test_arff_nominal_values_are_read_as_declared(write_data):
    text = "@relation r\n@attribute a {'?',NA,CO,Co}\n@attribute b real\n@attribute class {p,q}\n"
    text += "@data\n'?',1,p\n?,'?',q\nNA,2,p\nCO,3,q\nCo,4,p\n{1 5}\n"
    with sources.open_source(write_data(text), ReaderOptions()) as table:
        [frame] = table.read_frames(set(), True)
    assert "a" in table.categorical
    assert frame["a"].cat.categories.tolist() == ["?", "NA", "CO", "Co"]
    assert frame["a"].cat.codes.tolist() == [0, -1, 1, 2, 3, 0]
    np.testing.assert_array_equal(frame["b"], [1, np.nan, 2, 3, 4, 5])


def test_parquet_directory_keeps_partition_values_as_written(table, tmp_path):
    table["kind"] = np.repeat(["01", "1", "2"], 10)
    table.to_parquet(tmp_path / "parts", partition_cols=["kind"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    data = read_dataset(tmp_path / "parts", "kind")
    assert data.y.tolist() == table["kind"].tolist()
    np.testing.assert_array_equal(data.X, table.iloc[:, :3])
    batches = list(read_batches(tmp_path / "parts", data.schema))
    np.testing.assert_array_equal(pd.concat([batch.X for batch in batches]), data.X)


@pytest.mark.parametrize("name", ["tube", "__null_dask_index__"])
def test_parquet_index_is_an_identifier(name, table, rng, read_data, assert_same_data):
    index = pd.Index(rng.normal(size=30).round(4), name=name)
    assert_same_data(data := read_data(table.set_axis(index).to_parquet()))
    assert data.ids.columns.tolist() == [name]
    assert name in read_data(table.set_axis(index).to_parquet(), keep=name).X


def test_parquet_index_may_hold_the_labels(table, read_data, assert_same_data):
    assert_same_data(read_data(table.set_index("kind").rename_axis("class").to_parquet(), None))


def test_parquet_list_column_can_be_ignored(table, read_data, assert_same_data):
    assert_same_data(read_data(table.assign(peaks=[[1, 2]] * 30).to_parquet(), ignore="peaks"))


def test_quoted_field_may_contain_newlines_and_commas(table, read_data, assert_same_data):
    comments = ["dry, cracked, pale, small\nsee page 4, 5, and 6, too\nok", "fine"] * 15
    assert_same_data(read_data(table.assign(text=comments), ignore="text"))


@pytest.mark.parametrize("name", ["PAR1", "MATLAB score", "# cells"])
def test_first_column_name_resembling_a_marker_is_kept(name, table, read_data, write_data):
    content = table[["legs", "mass", "kind"]].rename(columns={"legs": name})
    data = read_data(content)
    assert data.X.columns.tolist() == [name, "mass"]
    [batch] = read_batches(write_data(content), data.schema)
    np.testing.assert_array_equal(batch.X, content.iloc[:, :2])
    assert read_data(content, ignore=name).X.columns.tolist() == ["mass"]


@pytest.mark.parametrize("index", [2, 700, 2900])
def test_ambiguous_point_raises_in_any_block(index, read_data, monkeypatch):
    monkeypatch.setattr(sources, "_TEXT_BLOCK_LENGTH", 8000)
    lines = ["count;kind", *(f"{i * 7 % 900};{'ab'[i % 2]}" for i in range(3000))]
    lines[index] = "1.250;a"
    with pytest.raises(ValueError, match=r"'1\.250'.*decimal="):
        read_data("\n".join(lines))
    lines[index - 1] = "3,5;a"
    assert read_data("\n".join(lines), decimal=",").X["count"].max() == 1250
    if index < 1000:
        assert read_data("\n".join(lines)).X["count"].max() == 1250


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_scipy_sparse_npz_is_read(convert, table, read_data):
    matrix = table.assign(kind=np.repeat([0, 1, 2], 10)).to_numpy()
    data = read_data(serialize(sparse.save_npz, convert(matrix)), "last")
    np.testing.assert_array_equal(data.X, matrix[:, :3])
    assert data.y[::10].tolist() == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("labels", "expected"), [([1, 2, 1], "aba"), ([1.0, 3.0, 2.0], "acb"), ([0, 1, 0], "aba")]
)
def test_matlab_labels_count_from_one(labels, expected, rng, read_data):
    arrays = {"X": rng.normal(size=(3, 2)), "y": labels, "class_names": np.array([*"abc"], object)}
    assert read_data(serialize(savemat, arrays), None).y.tolist() == list(expected)


def make_matlab_string(name):
    """Return the MAT-file element of a ``string`` variable, which SciPy cannot write."""

    def pack_element(kind, payload):
        return struct.pack("<II", kind, len(payload)) + payload + b"\0" * (-len(payload) % 8)

    reference = serialize(savemat, {"r": np.ones((6, 1), np.uint32)})[128:]
    texts = b"".join(pack_element(1, text) for text in (name, b"MCOS", b"string"))
    return pack_element(14, pack_element(6, struct.pack("<II", 17, 0)) + texts + reference)


def test_matlab_string_is_skipped_unless_it_is_the_label(table, read_data, assert_same_data):
    X, y = table.iloc[:, :3].to_numpy(), table["kind"].to_numpy(object)
    content = serialize(savemat, {"X": X, "y": y})
    data = read_data(content[:128] + make_matlab_string(b"title") + content[128:], None)
    assert_same_data(data, names=None)
    with pytest.raises(ValueError, match=r"string.*'y'.*cellstr"):
        read_data(serialize(savemat, {"X": X}) + make_matlab_string(b"y"), None)


@pytest.mark.parametrize("member", ["table.csv", "bolt/1.png"])
def test_deflate64_error_names_the_method(member, read_data):
    content = bytearray(make_zip({member: "a,kind\n1,b\n"}))
    content[8] = content[content.index(b"PK\1\2") + 10] = 9  # the compression method
    with pytest.raises(ValueError, match=r"Deflate64.*Extract"):
        read_data(bytes(content))


def test_cluster_table_uses_partition_values_and_index_metadata(table, rng, tmp_path):
    pytest.importorskip("dask")
    from separa.cli.cluster import ClusterTable
    from separa.cli.options import InputOptions

    table = table.assign(kind=np.repeat(["01", "1", "2"], 10), peaks=[[1, 2]] * 30)
    table.index = pd.Index(rng.normal(size=30).round(4), name="tube")
    table.to_parquet(tmp_path / "parts", partition_cols=["kind"])
    files = ClusterTable(str(tmp_path / "parts"))
    data = files.read_sample(InputOptions(target="kind", ignore=["peaks"]))
    assert data.schema.features == ["length", "mass", "legs"]
    assert (data.schema.ids, data.schema.classes) == (["tube"], ["01", "1", "2"])
    assert files.batches[0].read_samples(data.schema).y.tolist() == ["01"] * 10
