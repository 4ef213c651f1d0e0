import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from separa._base.validation import take_rows


@pytest.mark.parametrize(
    "table",
    [
        [5, 6, 7],
        np.array([5, 6, 7]),
        pd.Series([5, 6, 7], index=[2, 1, 0]),
        pd.DataFrame({0: [5, 6, 7]}, index=[2, 1, 0]),
        pd.Categorical([5, 6, 7]),
        pa.array([5, 6, 7]),
        pa.table({"a": [5, 6, 7]}),
    ],
    ids=lambda table: type(table).__name__,
)
def test_take_rows_is_positional_and_preserves_type(table):
    taken = take_rows(table, np.array([2, 0]))
    assert type(taken) is type(table)
    assert np.asarray(taken).ravel().tolist() == [7, 5]
