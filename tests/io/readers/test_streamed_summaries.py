"""Summary rows below a table that is read in several batches."""

import pandas as pd
import pytest

from separa.io.readers import sources
from separa.io.readers.dataset import read_batches


@pytest.mark.parametrize("row_count", [870, 880, 890, 900])
@pytest.mark.parametrize(("scale", "extra_count"), [(1, 0), (2, 1)])
def test_total_row_is_checked_against_all_batches(
    row_count, scale, extra_count, table, read_data, write_data, monkeypatch
):
    schema = read_data(table).schema
    monkeypatch.setattr(sources, "_TEXT_BLOCK_LENGTH", 500)
    rows = pd.concat([table] * 30)[:row_count]
    total = {"kind": "Total", **(scale * rows.iloc[:, :3].sum()).round(2)}
    batches = list(read_batches(write_data(pd.concat([rows, pd.DataFrame([total])])), schema))
    assert len(batches) > 1
    assert sum(len(batch.X) for batch in batches) == row_count + extra_count
