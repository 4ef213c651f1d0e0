"""Format details that matter only when a file is read for a fitted model."""

import numpy as np
import pandas as pd
import pytest

from separa import TableEncoder
from separa.io.readers.dataset import read_batches
from separa.io.readers.schema import Schema


def test_list_column_raises_only_as_a_feature(table, read_data, write_data, assert_same_data):
    schema = read_data(table).schema
    path = write_data(table.assign(peaks=[[1, 2]] * 30).to_parquet())
    assert_same_data(*read_batches(path, schema))
    with pytest.raises(ValueError, match="'legs' holds lists"):
        list(read_batches(write_data(table.assign(legs=[[1]] * 30).to_parquet()), schema))


def test_model_with_quotes_in_its_names_reads_a_single_quoted_file(write_data):
    quoted = pd.DataFrame({"'the site'": ["'far north'", "'far south'", "east"] * 4})
    encoder = TableEncoder().fit(quoted)
    path = write_data(quoted.assign(x=np.arange(12) % 5))
    [batch] = read_batches(path, Schema.from_model(encoder))
    np.testing.assert_array_equal(encoder.transform(batch.X), encoder.transform(quoted))


def test_currency_and_error_tokens_pass_the_delimited_reader(table, read_data, write_data):
    schema = read_data(table).schema
    table["length"] = ["#SPILL!", "-nan", "-$1.09", *table["length"][3:]]
    for data in (read_data(table), *read_batches(write_data(table), schema)):
        np.testing.assert_array_equal(data.X["length"][:3], [np.nan, np.nan, -1.09])
