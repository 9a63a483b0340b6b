import runpy
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import HashingVectorizer

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def test_sentences_example_retrieves_each_query(capsys):
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "sentences.py"))
    # Replaces the sentence transformer, which needs a download.
    vectorizer = HashingVectorizer(n_features=256, dtype=np.float32)
    docstrings = sorted(set(example["read_docstrings"]()))
    sentences = [*docstrings[:1_500], *example["QUERIES"]]

    example["run_study"](sentences, lambda texts: vectorizer.transform(texts).toarray())

    output = capsys.readouterr().out
    for query in example["QUERIES"]:
        assert f"    {query}\n" in output


def test_clicks_example_predicts_and_searches(click_frame, capsys):
    click_frame.drop(columns="buy").to_csv("log.csv", index=False)
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "clicks.py"))

    example["run_study"]("log.csv", "click")

    assert pd.read_csv("scores.csv").click.corr(click_frame.click) > 0.5
    assert "Nearest neighbors of row 0: [" in capsys.readouterr().out
