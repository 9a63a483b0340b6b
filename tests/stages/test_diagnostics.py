"""The explained variance of a code, with scikit-learn as the oracle."""

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import binexp


@pytest.mark.parametrize(("method", "hashes"), [("lsh", 8), ("lsh", 128), ("pq", 16)])
def test_explained_variance_equals_regression_r2(labeled_vectors, method, hashes):
    vectors, class_ids = labeled_vectors
    x = vectors.numpy()
    split = np.repeat(["train", "val", "test"], [1_000, 400, 100])
    is_train = split == "train"
    is_val = split == "val"

    runs = binexp.run(
        x,
        labels=pd.DataFrame({"y": class_ids, "split": split}),
        target="y",
        method=method,
        hashes=hashes,
        retrieval=False,
        options={"pq.cell_bits": 4},
    )

    run = runs.iloc[-1]
    binexp.export(run.id, "model")
    codes = binexp.load_bundle("model").model.encode_batch(vectors)
    head_inputs = codes.to_head_inputs().astype(float)
    whitened = PCA(whiten=True).fit(x[is_train]).transform(x)
    oracle = LinearRegression().fit(head_inputs[is_train], whitened[is_train])
    reconstruction = oracle.predict(head_inputs[is_val])
    expected = r2_score(whitened[is_val], reconstruction, multioutput="variance_weighted")
    assert run.explained_variance == pytest.approx(expected, abs=0.005)
