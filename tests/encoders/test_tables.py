import torch

from binexp.encoders.tables import EmbeddingTables
from binexp.nn.layers import make_generator


def test_embedding_tables_gradient_matches_autograd_with_penalty():
    rng = make_generator("test", 0)
    tables = EmbeddingTables(row_counts=[9], dimension=5, penalty=0.3, rng=rng)
    tokens = torch.randint(8, (60, 1), generator=rng)
    output_gradient = torch.randn(60, 1, 5, generator=rng)

    (actual,) = torch.autograd.grad((tables(tokens) * output_gradient).sum(), tables.table)

    penalty = 0.3 * tables.table.square().sum()
    reference_loss = (tables.table[tokens] * output_gradient).sum() + penalty
    (expected,) = torch.autograd.grad(reference_loss, tables.table)
    torch.testing.assert_close(actual, expected)
