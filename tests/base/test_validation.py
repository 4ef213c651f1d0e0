import numpy as np
import pytest

from separa import PCA


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("index", [(0, 0), (35_000, 50), (-1, -1)])
def test_single_nan_in_a_large_array_raises(order, index):
    X = np.ones((70_001, 101), np.float32, order=order)
    X[index] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        PCA(1).fit(X)
