"""OpenML sources, with a mock of the service."""

import hashlib
import io
import json
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch

from binexp.exceptions import InputError

ARFF_HEADER = """@RELATION study
@attribute size REAL
@attribute 'the grade' {0,1,2}
@attribute note {x,'a, b'}
@attribute class {no,yes}
@data
"""
ARFF_TEXT = ARFF_HEADER + "".join(
    f"{i % 7}.5,{i % 3},{'?' if i % 9 else 'x'},{'yes' if i % 5 < 2 else 'no'}\n"
    for i in range(200)
)


class MockResponse(io.BytesIO):
    def info(self):
        return {}  # The HTTP headers.


@pytest.fixture
def mock_openml(monkeypatch, tmp_path):
    """Replace scikit-learn's HTTP client with one that serves `ARFF_TEXT` as dataset 61."""
    description = {
        "id": "61",
        "name": "study",
        "version": "1",
        "status": "active",
        "format": "ARFF",
        "description": "",
        "file_id": "61",
        "url": "https://openml.invalid/study.arff",
        "md5_checksum": hashlib.md5(ARFF_TEXT.encode()).hexdigest(),
    }
    features = [
        {
            "index": str(index),
            "name": name,
            "data_type": "numeric" if name == "size" else "nominal",
            "is_target": "true" if name == "class" else "false",
            "number_of_missing_values": "0",
            "is_ignore": "false",
            "is_row_identifier": "false",
        }
        for index, name in enumerate(["size", "the grade", "note", "class"])
    ]
    bodies_by_url_suffix = {
        "data/61": json.dumps({"data_set_description": description}),
        "data/features/61": json.dumps({"data_features": {"feature": features}}),
        "data/qualities/61": json.dumps({"data_qualities": {"quality": []}}),
        "study.arff": ARFF_TEXT,
    }

    def open_url(request, *_, **__):
        for url_suffix, body in bodies_by_url_suffix.items():
            if request.get_full_url().endswith(url_suffix):
                return MockResponse(body.encode())
        raise URLError("no such dataset")

    monkeypatch.setattr("sklearn.datasets._openml.urlopen", open_url)
    monkeypatch.setattr("sklearn.datasets._openml.time.sleep", lambda _: None)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path / "downloads"))


@pytest.mark.usefixtures("mock_openml")
def test_openml_dataset_equals_arff_file(load_dataset):
    Path("study.arff").write_text(ARFF_TEXT)
    expected = load_dataset("study.arff", target="class")

    actual = load_dataset("openml:61")

    assert torch.equal(actual.outcomes[0].values, expected.outcomes[0].values)
    for actual_column, expected_column in zip(actual.columns, expected.columns, strict=True):
        assert actual_column.name == expected_column.name
        assert actual_column.kind == expected_column.kind
        assert np.array_equal(actual_column.keys, expected_column.keys)


@pytest.mark.usefixtures("mock_openml")
@pytest.mark.filterwarnings("ignore:A network error")
def test_openml_download_error_names_dataset(load_dataset):
    with pytest.raises(InputError, match="cannot fetch OpenML dataset 62"):
        load_dataset("openml:62")
