"""A modified model file either loads and works, or raises ValueError. It never crashes."""

import io
import json
import pickle
import warnings
import zipfile
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_models import compute_outputs, get_fitted_model

import separa
from separa._base.constraints import get_fitted_specs
from separa.io.model_file import archive as model_archive
from separa.io.model_file.serialization import KINDS

INVALID_VALUES = [
    *(None, True, -1, 0, 1, 3, 2**31, 10**30, -0.5, 1e308, "", "auto", "hamming", "os.system"),
    *([], [[]], [1, "a"], {}, {"type": "float", "value": "nan"}, {"type": "array", "file": "x"}),
]
ARRAY_CHANGES = [
    lambda a: a[1:],
    lambda a: a[:0],
    lambda a: a[..., 1:],
    lambda a: np.concatenate([a, a]),
    lambda a: np.concatenate([a, a], axis=-1),
    lambda a: a[None],
    lambda a: a.T,
    lambda a: a[::-1],
    lambda a: a.astype(str),
    lambda a: a.astype(np.float32),
    lambda a: a.astype(np.uint8),
    lambda a: a.astype(np.uint64),
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: a * 0,
    lambda a: a * 0 - 1,
    lambda a: a + 10**9,
    lambda a: a * np.nan,
    lambda a: a + np.inf,
    lambda a: a * 1e300,
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("corruption") / "model.separa"


@cache
def get_file_bytes(kind, path):
    separa.save(get_fitted_model(kind), path)
    return path.read_bytes()


class EditableModelFile:
    """A model file's document and arrays, which can be modified and written again."""

    def __init__(self, kind, path):
        self.kind, self.path = kind, path
        with zipfile.ZipFile(io.BytesIO(get_file_bytes(kind, path))) as archive:
            self.document = json.loads(archive.read("model.json"))
            self.arrays = {name: np.load(archive.open(name)) for name in archive.namelist()[1:]}
        self.model = self.document["model"]

    def modify_array(self, attribute, change):
        name = self.model["state"][attribute]["file"]
        self.arrays[name] = change(self.arrays[name])

    def load(self, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(self.path, "w", compression) as archive:
            archive.writestr("model.json", json.dumps(self.document))
            for name, array in self.arrays.items():
                with archive.open(name, "w") as member:
                    member.write(array) if isinstance(array, bytes) else np.save(member, array)
        return separa.load(self.path)

    def assert_works_or_raises(self):
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, MemoryError):
            compute_outputs(self.load(), self.kind)


def iter_entries(node):
    """Yield every (container, key) pair of a JSON document."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from iter_entries(node[key])


kinds = st.sampled_from(list(KINDS))


@given(kinds, st.floats(0, 1, exclude_max=True))
def test_load_rejects_truncated_file(path, kind, fraction):
    content = get_file_bytes(kind, path)
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match=r"truncated|not a separa model"):
        separa.load(path)


@settings(max_examples=80)
@given(kinds, st.randoms(use_true_random=False))
def test_bit_flip_raises_or_preserves_outputs(path, kind, random):
    content = bytearray(get_file_bytes(kind, path))
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    path.write_bytes(content)
    try:
        model = separa.load(path)
    except ValueError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        expected = compute_outputs(get_fitted_model(kind), kind)
        np.testing.assert_equal(compute_outputs(model, kind), expected)


@settings(max_examples=150)
@given(kinds, st.data())
def test_modified_field_works_or_raises(path, kind, data):
    model_file = EditableModelFile(kind, path)
    container, key = data.draw(st.sampled_from(list(iter_entries(model_file.document))))
    if data.draw(st.booleans()):
        container[key] = data.draw(st.sampled_from(INVALID_VALUES))
    else:
        del container[key]
    model_file.assert_works_or_raises()


@settings(max_examples=150)
@given(kinds, st.data())
def test_modified_array_works_or_raises(path, kind, data):
    model_file = EditableModelFile(kind, path)
    if model_file.arrays:
        name = data.draw(st.sampled_from(list(model_file.arrays)))
        with np.errstate(all="ignore"), suppress(TypeError, ValueError, OverflowError):
            change = data.draw(st.sampled_from(ARRAY_CHANGES))
            model_file.arrays[name] = change(model_file.arrays[name])
        model_file.assert_works_or_raises()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "sklearn" not in KINDS[kind]])
def test_consistently_resized_dimension_works_or_raises(kind, path):
    specs = get_fitted_specs(get_fitted_model(kind))
    for dimension in {length for spec in specs.values() for length in spec.shape}:
        for length in (0, 1, 50):
            model_file = EditableModelFile(kind, path)
            for name, spec in specs.items():
                node = model_file.model["state"][name]
                if dimension in spec.shape and isinstance(node, dict) and "file" in node:
                    array = model_file.arrays[node["file"]]
                    shape = np.where(np.array(spec.shape) == dimension, length, array.shape)
                    model_file.arrays[node["file"]] = np.resize(array, shape)
            model_file.assert_works_or_raises()


@pytest.mark.parametrize("kind", ["KNNClassifier", "ParzenDensity", "KNNDensity", "RCEClassifier"])
def test_references_with_wrong_feature_count_raise(kind, path):
    model_file = EditableModelFile(kind, path)
    model_file.modify_array("references_", lambda rows: np.hstack([rows, rows]))
    with pytest.raises(ValueError, match=r"corrupt|differ in their number of features"):
        compute_outputs(model_file.load(), kind)


@pytest.mark.parametrize(
    ("attribute", "change", "message"),
    [
        ("labels_", lambda a: a + 1, "labels_ has indices outside"),
        ("labels_", lambda a: a - 1, "labels_ has indices outside"),
        ("labels_", lambda a: a[1:], "shape"),
        ("labels_", lambda a: a / 1, "labels_ does not hold int"),
        ("references_", lambda a: a + np.inf, "references_ does not hold finite"),
        ("references_", lambda a: a * np.nan, "references_ does not hold finite"),
        ("references_", lambda a: a.astype(object), "must hold numbers or text"),
        ("references_", lambda a: pickle.dumps(a), "corrupt"),
    ],
)
def test_load_error_names_invalid_attribute(attribute, change, message, path):
    model_file = EditableModelFile("KNNClassifier", path)
    model_file.modify_array(attribute, change)
    with pytest.raises(ValueError, match=message):
        model_file.load()


def test_load_reports_newer_format(path):
    model_file = EditableModelFile("LDA", path)
    model_file.document = {"format": 3}
    with pytest.raises(ValueError, match=r"format 3, from a newer release.*upgrade"):
        model_file.load()


@pytest.mark.parametrize("kind", ["os.system", "evaluate", "LogisticRegression"])
def test_load_rejects_unlisted_kind(kind, path):
    model_file = EditableModelFile("LDA", path)
    model_file.model["kind"] = kind
    with pytest.raises(ValueError, match="unknown to this release"):
        model_file.load()


def test_load_rejects_undeclared_attribute(path):
    model_file = EditableModelFile("LDA", path)
    model_file.model["state"]["transform"] = 1
    with pytest.raises(ValueError, match="'transform'"):
        model_file.load()


def test_load_uses_default_for_absent_parameter(path):
    model_file = EditableModelFile("KNNClassifier", path)
    del model_file.model["parameters"]["weights"]
    assert model_file.load(zipfile.ZIP_DEFLATED).weights == "uniform"


def test_load_rejects_oversized_array_header_before_allocation(path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**9)}
    np.lib.format.write_array_header_1_0(header, fields)
    model_file = EditableModelFile("LDA", path)
    model_file.modify_array("components_", lambda _: header.getvalue())
    with pytest.raises(ValueError, match=r"declares shape .* but holds 0 bytes"):
        model_file.load()


def test_load_rejects_excessive_compression_ratio(path):
    model_file = EditableModelFile("LDA", path)
    model_file.modify_array("components_", lambda _: np.zeros(9 * 10**6))
    with pytest.raises(ValueError, match="would decompress to"):
        model_file.load(zipfile.ZIP_DEFLATED)


def test_size_limit_applies_to_save_and_load(path, monkeypatch):
    model_file = EditableModelFile("LDA", path)
    monkeypatch.setattr(model_archive, "MAX_MODEL_BYTES", 500)
    with pytest.raises(ValueError, match="the limit is 500"):
        model_file.load()
    with pytest.raises(ValueError, match="the limit is 500"):
        separa.save(get_fitted_model("LDA"), path)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", pickle.dumps({})])
def test_load_rejects_other_file_formats(content, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a separa model"):
        separa.load(path)
