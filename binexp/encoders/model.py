"""The encoder network, and the stage that trains it on the targets and embeds every row."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from binexp.core.device import to_cpu, to_device, use_current_device
from binexp.core.memory import concatenate_tensors
from binexp.core.outcomes import Outcome
from binexp.data.dataset import Dataset
from binexp.data.preprocessing import Features, Preprocessor
from binexp.encoders.config import EncoderConfig
from binexp.encoders.embedding import Embedding, FittedEncoder
from binexp.encoders.scarf import PretrainingResult
from binexp.nn.layers import Dropout, Linear, Objective, find_labeled_rows, make_generator
from binexp.nn.trainer import EarlyStopping, train_modules

EMBEDDING_CHUNK_ROW_COUNT = 2_048

FALLBACK_STEP_COUNT = 24
FALLBACK_BATCH_SIZE = 512
FALLBACK_INITIAL_STEP_SIZE = 0.2  # Relative to the standard deviation of the column's vectors.


class EncoderNetwork(nn.Module):
    """A body, an optional linear projection, and an objective.

    `forward` returns the embedding, from which `objective` computes the logits and the loss.
    """

    objective: Objective

    def __init__(
        self,
        config: EncoderConfig,
        preprocessor: Preprocessor,
        targets: list[Outcome],
        train_slice: slice,
        rng: torch.Generator,
        class_vectors: Tensor | None = None,
    ) -> None:
        super().__init__()
        options = config.options
        # Row weights have a mean of 1 over all training rows, so a labeled row's mean weight is
        # `train_slice.stop / labeled_count`. The loss is a mean over the labeled rows.
        labeled_count = len(find_labeled_rows(targets, train_slice))
        row_loss_weight = train_slice.stop / labeled_count**2
        self.body = config.architecture.build_body(
            config.embedder, preprocessor, row_loss_weight, rng
        )
        self.dropout = Dropout(options.dropout, rng)
        has_projection = options.output_width or config.objective.needs_projection
        self.projection = Linear(options.width, config.dimension, rng) if has_projection else None
        self.objective = config.objective.build_objective(
            targets, train_slice, class_vectors, config.dimension, rng
        )

    def forward(self, features: Features) -> Tensor:
        """Return the embeddings, of shape (row_count, dimension)."""
        activations = self.dropout(self.body.supervised_layer(self.body(features)))
        if self.projection:
            activations = self.projection(activations)
        return self.objective.to_embedding(activations)

    @torch.no_grad()
    def embed_chunks(self, features: Features) -> Iterator[Tensor]:
        """Yield the embeddings of consecutive chunks of rows, without gradients."""
        for start in range(0, len(features), EMBEDDING_CHUNK_ROW_COUNT):
            yield self(features[start : start + EMBEDDING_CHUNK_ROW_COUNT])


def fit_fallbacks(
    network: EncoderNetwork, features: Features, row_indices: Tensor, rng: torch.Generator
) -> None:
    """Fit the vector of an unseen value, in the columns whose training rows have almost none.

    Each fallback vector minimizes the change in the predictions for `row_indices` when it replaces
    the column's actual value. It starts at the column's mean vector and follows normalized gradient
    descent. If there are fallbacks, `network` is left frozen and in eval mode.
    """
    column_embeddings = network.body.column_embeddings
    fallbacks = column_embeddings.fallbacks
    if fallbacks is None:
        return

    def sample_batch() -> Features:
        positions = torch.randint(len(row_indices), (FALLBACK_BATCH_SIZE,), generator=rng)
        return features[row_indices[positions]]

    network.eval().requires_grad_(False)
    sample_vectors = column_embeddings(sample_batch())[:, fallbacks.output_indices]
    stds = sample_vectors.std(dim=0).norm(dim=1, keepdim=True)
    fallbacks.is_fitted.fill_(True)
    fallbacks.vectors = sample_vectors.mean(dim=0).requires_grad_()
    for step in range(FALLBACK_STEP_COUNT):
        loss = _compute_masking_loss(network, sample_batch(), fallbacks.token_indices)
        (gradient,) = torch.autograd.grad(loss, fallbacks.vectors)
        direction = nn.functional.normalize(gradient, eps=1e-30)
        step_size = FALLBACK_INITIAL_STEP_SIZE * (1 - step / FALLBACK_STEP_COUNT)
        fallbacks.vectors.data -= step_size * stds * direction
    fallbacks.vectors = fallbacks.vectors.detach()


def _compute_masking_loss(
    network: EncoderNetwork, batch: Features, token_indices: Tensor
) -> Tensor:
    """Return the loss against the unmasked predictions, with one token of each row set to 0.

    The masked column cycles through `token_indices`.
    """
    with torch.no_grad():
        soft_targets = [
            target.inverse_link(logits) for target, logits in network.objective(network(batch))
        ]
    masked_indices = token_indices[torch.arange(len(batch)) % len(token_indices), None]
    masked_batch = replace(batch, tokens=batch.tokens.scatter(1, masked_indices, 0))
    masked_outputs = network.objective(network(masked_batch))
    losses = [
        target.compute_losses(logits, soft_target)
        for (target, logits), soft_target in zip(masked_outputs, soft_targets, strict=True)
    ]
    return torch.cat(losses).sum()


class EncoderTrainer:
    """A new `EncoderNetwork` and one dataset's features. Use it inside `use_current_device()`."""

    def __init__(
        self,
        config: EncoderConfig,
        dataset: Dataset,
        preprocessor: Preprocessor,
        rng: torch.Generator,
    ) -> None:
        self.config = config
        self.preprocessor = preprocessor
        self.targets = to_device(dataset.targets)
        self.features = to_device(preprocessor.transform(dataset.columns))
        self.train_slice = dataset.get_slice("train")
        self.val_slice = dataset.get_slice("val")
        self.network = EncoderNetwork(
            config=config,
            preprocessor=preprocessor,
            targets=self.targets,
            train_slice=self.train_slice,
            rng=rng,
            class_vectors=to_device(dataset.class_vectors),
        )

    def forward_batch(self, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings of `row_indices` and the objective's loss on them."""
        embeddings = self.network(self.features[row_indices])
        return embeddings, self.network.objective.compute_loss(embeddings, row_indices)

    def embed(self, row_slice: slice) -> Tensor:
        """Return the embeddings of `row_slice`, without gradients."""
        return torch.cat(list(self.network.embed_chunks(self.features[row_slice])))

    def fit(self, rng: torch.Generator) -> tuple[list[float], int]:
        """Train the network, then its fallback vectors, on the labeled training rows.

        Return the validation BSS of each epoch, and the 1-based best epoch.
        """
        architecture = self.config.architecture
        options = self.config.options
        objective = self.network.objective
        labeled_indices = find_labeled_rows(self.targets, self.train_slice)
        curve = []

        def compute_validation_score() -> float:
            embeddings = self.embed(self.val_slice)
            objective.calibrate(embeddings, self.val_slice)
            skill = objective.compute_skill(embeddings, self.val_slice)
            curve.append(skill)
            if architecture.uses_accuracy_for_stopping:
                return objective.compute_accuracy(embeddings, self.val_slice)
            return skill

        patience = architecture.choose_patience(len(labeled_indices))
        early_stopping = EarlyStopping(options.epochs, patience)
        train_modules(
            learning_rates={self.network: options.rate},
            make_batches=lambda: architecture.make_batches(labeled_indices, rng),
            compute_loss=lambda row_indices: self.forward_batch(row_indices)[1],
            compute_validation_score=compute_validation_score,
            early_stopping=early_stopping,
            optimizer_config=architecture.optimizer_config,
        )
        fit_fallbacks(self.network, self.features, labeled_indices, rng)
        return curve, early_stopping.best_epoch

    @torch.no_grad()
    def make_embedding(
        self, curve: list[float], best_epoch: int, pretrained_epoch_count: int | None = None
    ) -> Embedding:
        """Embed every row, calibrate the intercepts, and return the result on the CPU.

        The arguments are only recorded in the `FittedEncoder`.
        """
        network = self.network
        logit_chunks: dict[str, list[Tensor]] = {target.name: [] for target in self.targets}

        def embed_and_collect_logits() -> Iterator[Tensor]:
            for chunk in network.embed_chunks(self.features):
                for target, chunk_logits in network.objective(chunk):
                    logit_chunks[target.name].append(chunk_logits)
                yield chunk

        vectors = concatenate_tensors(embed_and_collect_logits(), len(self.features))
        logits = {name: torch.cat(chunks) for name, chunks in logit_chunks.items()}
        network.objective.calibrate_intercepts(logits, self.train_slice)
        encoder = FittedEncoder(
            preprocessor=self.preprocessor,
            weights=network.state_dict(),
            curve=curve,
            best_epoch=best_epoch,
            metrics={
                "parameters": _count_parameters(network.body.column_embeddings),
                "encoder_parameters": _count_parameters(network),
                "pretrained_epochs": pretrained_epoch_count,
            },
        )
        return to_cpu(Embedding(vectors, logits, encoder, network.objective.has_linear_logits))


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def train_encoder(
    config: EncoderConfig, seed: int, dataset: Dataset, pretrained: PretrainingResult | None = None
) -> Embedding:
    """Train an encoder on the targets, starting from any `pretrained` body, and embed every row."""
    dataset = dataset.merge_copies()
    preprocessor = config.fit_preprocessor(dataset)
    with use_current_device():
        rng = make_generator("encoder", seed)
        trainer = EncoderTrainer(config, dataset, preprocessor, rng)
        pretrained_epoch_count = None
        if pretrained:
            trainer.network.body.load_state_dict(pretrained.weights)
            pretrained_epoch_count = pretrained.best_epoch
        curve, best_epoch = trainer.fit(rng)
        return trainer.make_embedding(curve, best_epoch, pretrained_epoch_count)
