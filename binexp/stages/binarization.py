"""The code stage: fit a binarizer, alone or jointly with the encoder, then encode every row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from binexp.binarizers.base import Binarizer, FittedBinarizer, Inputs, TruncatableModel
from binexp.binarizers.trainable import JointEncoder, Trainable
from binexp.codes.packed import Codes
from binexp.core.device import to_cpu, to_device, use_current_device
from binexp.data.dataset import Dataset
from binexp.encoders.config import EncoderConfig
from binexp.encoders.embedding import Embedding
from binexp.encoders.model import EncoderTrainer
from binexp.heads.base import BaselinePredictions
from binexp.nn.layers import make_generator

ENCODING_CHUNK_ROW_COUNT = 1 << 18


@dataclass(frozen=True, eq=False, kw_only=True)
class JointTrainingResult(Embedding):
    """The embedding of an encoder that was fine-tuned jointly with `binarizer_model`."""

    binarizer_model: FittedBinarizer


def fit_binarizer(
    binarizer: Binarizer,
    seed: int,
    dataset: Dataset,
    embedding: Embedding,
    baseline: BaselinePredictions,
) -> FittedBinarizer:
    """Fit `binarizer` to `embedding`, and return the model on the CPU."""
    inputs = _make_inputs(dataset, embedding, baseline)
    if not binarizer.uses_device:
        return binarizer.fit(inputs, make_generator("binarizer", seed))
    with use_current_device():
        return to_cpu(binarizer.fit(to_device(inputs), make_generator("binarizer", seed)))


def fit_jointly(
    binarizer: Trainable,
    encoder_config: EncoderConfig,
    seed: int,
    dataset: Dataset,
    initial_embedding: Embedding,
    baseline: BaselinePredictions,
) -> JointTrainingResult:
    """Fit `binarizer` while fine-tuning a copy of the encoder of `initial_embedding`."""
    encoder = initial_embedding.encoder
    assert encoder is not None
    with use_current_device():
        rng = make_generator("joint", seed)
        trainer = EncoderTrainer(encoder_config, dataset, encoder.preprocessor, rng)
        trainer.network.load_state_dict(encoder.weights)
        joint_encoder = JointEncoder(
            trainer.network, trainer.forward_batch, lambda: trainer.embed(dataset.get_slice("val"))
        )
        inputs = to_device(_make_inputs(dataset, initial_embedding, baseline))
        binarizer_model = binarizer.fit(inputs, rng, joint_encoder)
        del inputs  # Free the device memory before every row is embedded.
        embedding = trainer.make_embedding(curve=[], best_epoch=0)
        return JointTrainingResult(**vars(embedding), binarizer_model=to_cpu(binarizer_model))


def _make_inputs(dataset: Dataset, embedding: Embedding, baseline: BaselinePredictions) -> Inputs:
    """Return the training and validation inliers, with their targets and teacher logits."""
    train_indices, train_vectors = embedding.select_inliers(dataset.get_slice("train"))
    val_indices, val_vectors = embedding.select_inliers(dataset.get_slice("val"))
    row_indices = torch.cat([train_indices, val_indices])
    return Inputs(
        train=train_vectors,
        val=val_vectors,
        targets=[target.select_rows(row_indices) for target in dataset.targets],
        logits={
            target.name: baseline.get_teacher_logits(target.name)[row_indices]
            for target in dataset.targets
        },
    )


def truncate_model(bit_count: int, base_model: TruncatableModel) -> FittedBinarizer:
    """Return the model of the first `bit_count` bits of `base_model`, as a task function."""
    return base_model.truncate(bit_count)


def get_binarizer_model(result: JointTrainingResult) -> FittedBinarizer:
    """Return the binarizer model of `result`, as a task function."""
    return result.binarizer_model


def encode_embedding(binarizer_model: FittedBinarizer, embedding: Embedding) -> Codes:
    """Return the code of every row of `embedding`."""
    return encode_vectors(binarizer_model, embedding.vectors)


def encode_vectors(binarizer_model: FittedBinarizer, vectors: Tensor) -> Codes:
    """Encode `vectors`, of shape (row_count, dimension), in chunks to limit memory use."""
    chunks = vectors.split(ENCODING_CHUNK_ROW_COUNT)
    return Codes.concatenate(map(binarizer_model.encode, chunks), len(vectors))
