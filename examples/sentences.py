"""Find the smallest code that keeps the neighbors of sentence embeddings, and search it with faiss.

    pip install sentence-transformers faiss-cpu
    python sentences.py [FILE]

FILE has one sentence per line. The default corpus is the docstrings of Python's standard library.
The ledger and the bundle are written to the working directory.
"""

import ast
import sys
import sysconfig
from pathlib import Path

import binexp

QUERIES = ["How do I delete a directory?", "Turn a string into a date", "Wait for a thread to end"]
NEIGHBOR_COUNT = 2


def read_docstrings():
    """Yield the first paragraph of each function and class docstring in the standard library."""
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                first_paragraph = ast.get_docstring(node).split("\n\n")[0]
                yield " ".join(first_paragraph.split())


def run_study(sentences, embed_texts):
    """Print the nearest `sentences` to each query. `embed_texts` maps strings to a 2-D array."""
    vectors = embed_texts(sentences)
    binexp.run(vectors, method=["lsh", "itq", "pq"], hashes=[32, 64, 128, 256])
    # Without labels, `keep` is the recall of the 10 true neighbors among 100 candidates.
    verdict = binexp.best(keep=0.95).iloc[0]
    print(f"{verdict.answer}: {verdict.options} at {verdict.hashes} bits keeps {verdict.kept:.1%}")

    bundle_directory = Path(f"code-{verdict.run}")
    if not bundle_directory.exists():
        binexp.export(verdict.run, bundle_directory)
    bundle = binexp.load_bundle(bundle_directory)
    index = bundle.faiss_index(bundle.encode(vectors))

    # A Hamming index takes codes as queries; any other index takes float vectors.
    index_queries = embed_texts(QUERIES)
    if verdict.distance == "hamming":
        index_queries = bundle.encode(index_queries)
    _, neighbor_indices = index.search(index_queries, NEIGHBOR_COUNT)
    for query, row_indices in zip(QUERIES, neighbor_indices, strict=True):
        print(query)
        for row_index in row_indices:
            print(f"    {sentences[row_index][:90]}")


def main():
    from sentence_transformers import SentenceTransformer

    if len(sys.argv) > 1:
        sentences = Path(sys.argv[1]).read_text("utf-8").splitlines()
    else:
        sentences = read_docstrings()
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    run_study(sorted(set(sentences)), model.encode)


if __name__ == "__main__":
    main()
