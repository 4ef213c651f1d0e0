"""Delimited text with titles, comments, footers and locale-specific formats."""

import csv
import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from separa.io.readers import sources
from separa.io.readers.dataset import read_batches


def format_csv(table, **style):
    return table.to_csv(index=False, **style)


def insert_line(table, index, line):
    lines = format_csv(table).splitlines(keepends=True)
    return "".join([*lines[:index], line + "\n", *lines[index:]])


def append_summary(table, label, statistic):
    row = {"kind": label, **table.iloc[:, :3].agg(statistic).round(2)}
    return pd.concat([table, pd.DataFrame([row])])


def format_thousands(table, marks, **style):
    mass = [f"{value:,}".translate(str.maketrans(",.", marks)) for value in table["mass"]]
    return format_csv(table.assign(mass=mass), **style)


def format_markdown(table):
    content = insert_line(table, 1, "---,---,---,---")
    return re.sub("(?m)^(.+)$", r"|\1|", content).replace(",", "|")


STYLES = {
    "Excel's separator line": lambda t: "sep=;\n" + format_csv(t, sep=";"),
    "export details": lambda t: "Instrument,XR-2\nRun,17\nTarget,kind\n\n" + format_csv(t),
    "comments": lambda t: "# made by logger 2.1\n" + insert_line(t, 9, "# lamp changed, 14:00"),
    "NumPy's header": lambda t: "# " + format_csv(t),
    "units": lambda t: insert_line(t, 1, "mm,mg,,"),
    "groups above the names": lambda t: "size,size,body,\n" + format_csv(t),
    "a footnote": lambda t: format_csv(t) + "\nMeasured at 20 degrees\n",
    "joined files": lambda t: "\ufeff" + format_csv(t[:15]) + "\ufeff" + format_csv(t[15:]),
    "many rows of bare separators": lambda t: format_csv(t, sep=";", decimal=",") + ";;;\n" * 900,
    "many comments": lambda t: "# set up\n" * 90 + format_csv(t) + "# no reading\n" * 900,
    "a line of spaces": lambda t: insert_line(t, 3, "   "),
    "doubled carriage returns": lambda t: format_csv(t, lineterminator="\r\r\n"),
    "pandas' index": lambda t: t.to_csv(),
    "R's row names": lambda t: t.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "a printed frame": lambda t: t.to_string(),
    "Markdown": format_markdown,
    "a separator after the data only": lambda t: re.sub("(ant|bee|fly)", r"\1,", format_csv(t)),
    "thousands commas": lambda t: format_thousands(t, ",."),
    "thousands points": lambda t: format_thousands(t, ".,", sep=";", decimal=","),
    "thousands spaces": lambda t: format_thousands(t, "\xa0,", sep=";", decimal=","),
    "full-width digits": lambda t: format_csv(t).replace("5", "５"),
    "a label in capitals": lambda t: format_csv(t).replace("ant", "Ant ", 1),
    "totals": lambda t: format_csv(append_summary(t, "Total", "sum")),
    "means": lambda t: format_csv(append_summary(t, "Average:", "mean")),
    "totals headed in a numeric column": lambda t: (
        format_csv(t) + f"Total,{t.mass.sum():.1f},{t.legs.sum()},\n"
    ),
    "a note in the margin": lambda t: format_csv(t.assign(**{" ": ["check"] + [""] * 29})),
}


@pytest.mark.parametrize("style", STYLES)
def test_untidy_file_equals_clean_file(style, table, read_data, write_data, assert_same_data):
    content = STYLES[style](table)
    assert_same_data(read_data(content, "KIND"))
    [batch] = read_batches(write_data(content, "new"), read_data(table).schema)
    assert_same_data(batch)


def test_last_row_named_like_a_statistic_is_data(table, read_data):
    data = read_data(table.assign(name=[*map("n{}".format, range(29)), "Max"]))
    assert data.ids["name"].iloc[-1] == "Max"


NAMES = ["length", "Width (mm)", "pH", "花萼长度", "größe", "a, b", 'said "so"', "x1"]
LABELS = ["setosa", "NA", "None", "01", "1", "-1", "合格", "very good", "a,b", "a;b"]


@st.composite
def generate_table(draw):
    """Draw a table, and return its text in a random dialect, its target, names, X and y."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=6, unique=True))
    classes = draw(st.lists(st.sampled_from(LABELS), min_size=2, max_size=2, unique=True))
    n = draw(st.integers(8, 40))
    scales = 10.0 ** rng.integers(-1, 4, len(names))
    X = (rng.normal(size=(n, len(names))) * scales).round(draw(st.sampled_from([1, 2, 6])))
    X[:, -1] = rng.integers(0, 5, n)
    X[3:][rng.random(X[3:].shape) < draw(st.sampled_from([0, 0.1]))] = np.nan
    y = rng.permutation(np.resize(classes, n)).tolist()

    separator = draw(st.sampled_from(",;\t| "))
    decimal = draw(st.sampled_from(".,"))
    missing_token = draw(st.sampled_from(["?", "NA", "NaN", ""][: 3 if separator == " " else 4]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    padding = draw(st.sampled_from(["", " "]))
    has_header, label_index = draw(st.booleans()), draw(st.sampled_from([0, len(names)]))
    fields = [
        [missing_token if v != v else f"{v:.15g}".replace(".", decimal) for v in row] for row in X
    ]
    rows = [
        [*row[:label_index], label, *row[label_index:]]
        for row, label in zip(fields, y, strict=True)
    ]
    rows[:0] = [[*names[:label_index], "Kind", *names[label_index:]]] * has_header
    if separator != " ":
        extra = [""] * draw(st.integers(0, 2))
        rows = [[padding + field + padding for field in row] + extra for row in rows]
        rows += [[""] * len(rows[0])] * draw(st.integers(0, 2))
    rows.insert(draw(st.integers(0, n)), [])
    rows[:0] = [["Results"], []] * draw(st.booleans())

    file, end = io.StringIO(newline=""), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=end).writerows(rows)
    content = draw(st.sampled_from(["", "\ufeff"])) + file.getvalue()
    content = content.removesuffix(draw(st.sampled_from(["", end])))
    return content, "kind" if has_header else label_index + 1, names if has_header else None, X, y


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(generate_table())
def test_random_dialect_round_trips(read_data, example):
    content, target, names, X, y = example
    data = read_data(content, target)
    np.testing.assert_array_equal(data.X, X)
    assert data.y.tolist() == y
    assert names in (None, data.X.columns.tolist())


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_non_utf8_text_requires_encoding(encoding, table, read_data, assert_same_data):
    content = format_csv(table.set_axis(["长", "重", "腿", "类别"], axis=1)).encode(encoding)
    with pytest.raises(ValueError, match="Set encoding"):
        read_data(content, None)
    assert_same_data(read_data(content, None, encoding=encoding), names="长重腿")


@pytest.mark.parametrize("names", [[400, 410, 420], ["400nm", "410nm", "420nm"], [0, 1, 2]])
def test_numeric_header_is_detected(names, table, read_data, assert_same_data):
    data = read_data(table.set_axis([*names, "kind"], axis=1), "last")
    assert_same_data(data, names=map(str, names))


@pytest.mark.parametrize("width", [1, 20])
def test_spaces_in_text_fields_are_not_separators(width, read_data):
    lots = [f"lot {n % 4}" for n in range(24)]
    columns = {f"c{j}": lots[::-1] for j in range(width)}
    data = read_data(pd.DataFrame(columns | {"class": lots}), None)
    assert data.X.shape == (24, width)
    assert data.y.tolist() == lots


def test_header_argument_overrides_detection(table, read_data, assert_same_data):
    assert_same_data(read_data("a,b,c,d\n" + format_csv(table), "last", header=2))
    assert_same_data(read_data("gain: 2\n" * 700 + format_csv(table), header=701))
    data = read_data("1,2,3,wasp\n" + format_csv(table, header=False), "last", header=0)
    assert len(data.y) == 31


def test_ambiguous_mark_requires_decimal(read_data):
    content = "size\tkind\n1,234\ta\n5,678\tb\n"
    with pytest.raises(ValueError, match=r"Row 2, column 'size': '1,234'.*decimal="):
        read_data(content)
    assert read_data(content, decimal=",").X["size"].tolist() == [1.234, 5.678]
    assert read_data(content, decimal=".").X["size"].tolist() == [1234, 5678]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1.5,2,ant", "Row 8 has 3 fields"),
        ("1,5,2,3,ant", "Row 8 has 5 fields"),
        ("1.5 2 3 ant", "Row 8 has 1 field"),
        ("1.5，2，3，ant", "Row 8 has 1 field"),
        ('1.5,2,3,"ant', "Row 8 opens a quote"),
    ],
)
def test_malformed_row_error_names_the_row(line, message, table, read_data):
    with pytest.raises(ValueError, match=message):
        read_data(insert_line(table, 7, line))


def test_quoted_lines_error_names_the_cause(table, read_data):
    with pytest.raises(ValueError, match="one field"):
        read_data(re.sub("(?m)^(.+)$", r'"\1"', format_csv(table)))


@pytest.fixture
def long_table(table, monkeypatch):
    """A table longer than the inspected top rows, which is read in dozens of blocks."""
    monkeypatch.setattr(sources, "_TEXT_BLOCK_LENGTH", 500)
    return pd.concat([table] * 30, ignore_index=True)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_blocks_are_concatenated_in_order(compress, long_table, read_data, write_data):
    long_table.loc[::50, "kind"] = "two\nlines"
    # Nine rows near the end get an empty row above them, and a digit that makes their block text.
    pieces = format_csv(long_table, sep=";", decimal=",").rsplit("\n5,", 9)
    content = compress("\n\n５,".join(pieces).encode())
    data = read_data(content)
    batches = list(read_batches(write_data(content), data.schema))
    assert len(batches) > 3
    for X in (data.X, pd.concat([batch.X for batch in batches])):
        np.testing.assert_array_equal(X, long_table.iloc[:, :3])
    assert data.y.tolist() == long_table["kind"].tolist()
    assert data.rows[-1] == 901 + 9
    assert batches[-1].notes[0] == "Read 900 rows."


def test_typo_in_late_block_error_names_the_row(long_table, read_data, write_data):
    content = insert_line(long_table, 800, "5.1,15OO,4,ant")
    with pytest.raises(ValueError, match="Row 801, column 'mass': '15OO'"):
        read_data(content)
    with pytest.raises(ValueError, match="Row 801, column 'mass': '15OO'"):
        list(read_batches(write_data(content, "new"), read_data(long_table).schema))


def test_numeric_header_is_noted(table, read_data):
    data = read_data("1,2,3\n" + format_csv(table.iloc[:, :3], header=False), "last")
    expected = "Read the numbers in row 1 as column names. Pass header=0 if they are data."
    assert expected in data.notes
