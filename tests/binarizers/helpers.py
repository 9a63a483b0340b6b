"""Functions that several binarizer test modules use."""

import torch

from binexp.binarizers import BINARIZERS
from binexp.nn.layers import make_generator

BATCH_SIZE = 64


def sample_normal(*shape):
    """Return standard normal values that depend only on `shape`."""
    return torch.randn(shape, generator=make_generator(str(shape), 0))


def encode_to_bits(model, x):
    """Return the codes of `x` as a float64 tensor of shape (row_count, bit_count)."""
    return torch.from_numpy(model.encode(x).unpack_bits()).double()


def compute_r2(bits, y):
    """Return the fraction of the variance of `y` that a linear regression on `bits` explains."""
    design_matrix = torch.nn.functional.pad(bits, (0, 1), value=1)
    weights = torch.linalg.lstsq(design_matrix, y.double(), driver="gelsd").solution
    residuals = y - design_matrix @ weights
    return float(1 - residuals.var(dim=0).sum() / y.var(dim=0).sum())


def decode_codes(quantizer, codes):
    """Return the vectors that a `ProductQuantizer` reconstructs from `codes`."""
    subspace_indices = torch.arange(len(quantizer.centroids))
    centroids = quantizer.centroids[subspace_indices, codes.get_centroid_ids().astype("int64")]
    return quantizer.mean + centroids.flatten(1) @ quantizer.basis.flatten(1).T


def compute_quantization_error(quantizer, x):
    """Return the mean squared distance from the rows of `x` to their reconstructions."""
    return float((decode_codes(quantizer, quantizer.encode(x)) - x).square().sum(dim=1).mean())


def make_layer(method_name, inputs, **options):
    """Return the untrained 8-bit `Layer` of a method, in its first epoch."""
    layer = BINARIZERS[method_name](hashes=8, **options).layer(inputs, make_generator("test", 0))
    layer.begin_epoch()
    return layer


def compute_batch_loss(layer):
    """Return the loss of `layer` on the first `BATCH_SIZE` training rows."""
    z = layer.standardize(layer.inputs.train[:BATCH_SIZE])
    return layer.loss(z, torch.arange(BATCH_SIZE))
