import torch

from binexp.nn.layers import Dropout, make_generator


def test_dropout_resamples_mask_and_preserves_mean():
    dropout = Dropout(0.25, make_generator("test", 0))
    ones = torch.ones(200, 100)

    first_output = dropout(ones)
    second_output = dropout(ones)

    assert abs((first_output == 0).float().mean() - 0.25) < 0.02
    assert abs(first_output.mean() - 1) < 0.02
    assert not torch.equal(first_output, second_output)


def test_dropout_is_identity_in_eval_mode():
    dropout = Dropout(0.25, make_generator("test", 0)).eval()
    ones = torch.ones(200, 100)

    assert torch.equal(dropout(ones), ones)
