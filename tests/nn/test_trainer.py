import torch

from binexp.nn.layers import Linear, make_generator
from binexp.nn.trainer import AveragedAdamW, OptimizerConfig


def test_averaged_adamw_matches_torch_adamw():
    """It calls torch's functional `adamw`, whose signature may change between versions."""
    actual = Linear(4, 3, make_generator("weights", 0))
    expected = Linear(4, 3, make_generator("weights", 0))
    optimizer = AveragedAdamW(actual, 0.01, OptimizerConfig(weight_decay=0.3))
    reference = torch.optim.AdamW(expected.parameters(), lr=0.01, weight_decay=0.3)

    for batch in torch.randn(10, 8, 4, generator=make_generator("batches", 0)):
        actual(batch).square().mean().backward()
        optimizer.step()
        reference.zero_grad()
        expected(batch).square().mean().backward()
        reference.step()

    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
