"""The gradient of a batch's loss. It is the same whether the batch is whole, or split among passes and processes."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from dparl_kit import rng
from dparl_kit.data.batches import Batch
from dparl_kit.errors import UserError
from dparl_kit.model.network import Network
from dparl_kit.training.processes import ProcessGroup

Objective = Callable[[Tensor, Tensor, Tensor], list[Tensor | float]]  # pixels, embeddings, labels to the loss's terms


class Gradients:
    """`terms` are the loss and the hooks behind `objective`, which say whether they treat each image alone."""

    def __init__(
        self, network: Network, objective: Objective, scaler: GradScaler, group: ProcessGroup, terms: Iterable[object]
    ) -> None:
        self.network = network
        self.objective = objective
        self.scaler = scaler
        self.group = group
        self.per_image = all(map(_is_per_image, terms)) and not _normalises_batches(network.loss)
        self.passes = network.config.accumulate  # for this process's share of a batch

        # All gradients lie in one buffer, with the loss at its end, so that the processes add them up at once.
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        sizes = [weight.numel() for weight in weights]
        self.sums = torch.zeros(sum(sizes) + 1, device=network.device)
        for weight, gradient in zip(weights, self.sums[:-1].split(sizes), strict=True):
            weight.grad = gradient.view_as(weight)

    @property
    def parts(self) -> int:
        return self.passes * self.group.size

    def compute(self, batch: Batch, pixels: Tensor) -> Tensor:
        """Fill in each weight's `grad`, and return the loss, which stays on the device."""
        pixels = self._checked(pixels, batch)
        while True:
            self.sums.zero_()
            try:
                self._add_up(batch, pixels)
                return self.group.all_reduce(self.sums)[-1].clone()
            except torch.OutOfMemoryError:
                others_are_waiting = self.group.size > 1 and not self.per_image
                if self.parts >= len(batch) or others_are_waiting:
                    raise
                self.passes *= 2

    def _add_up(self, batch: Batch, pixels: Tensor) -> None:
        mine = range(self.group.rank, min(self.parts, len(batch)), self.group.size)
        parts = [slice(first, None, self.parts) for first in mine]
        if self.parts > 1 and not self.per_image:
            self._in_two_passes(batch, pixels, parts)
            return
        for rows in parts:
            embeddings, penalty = self._forward(batch, pixels, rows)
            terms = self.objective(pixels[rows], embeddings, batch.labels[rows])
            self._backward(_total([*terms, penalty], len(embeddings)) / len(batch))

    def _in_two_passes(self, batch: Batch, pixels: Tensor, parts: list[slice]) -> None:
        """For a loss over pairs: embed the whole batch, take the gradient there, and send it back in parts."""
        whole = torch.zeros(len(batch), self.network.width, device=self.network.device)
        with torch.no_grad():
            for rows in parts:
                whole[rows] = self._forward(batch, pixels, rows)[0]
        self.group.all_reduce(whole).requires_grad_()
        # Every process computes this same loss, and their gradients will be added up.
        self._backward(_total(self.objective(pixels, whole, batch.labels), len(batch)) / len(batch) / self.group.size)
        gradient = torch.zeros_like(whole) if whole.grad is None else whole.grad
        for rows in parts:
            embeddings, penalty = self._forward(batch, pixels, rows)
            penalty = _total([embeddings.new_zeros(()), penalty], len(embeddings)) / len(batch)
            ((embeddings * gradient[rows]).sum() * self.group.size + self.scaler.scale(penalty)).backward()
            self.sums[-1] += penalty.detach()

    def _forward(self, batch: Batch, pixels: Tensor, rows: slice) -> tuple[Tensor, Tensor | float]:
        """These rows' embeddings, and the prompt source's own term of the loss."""
        network = self.network
        state = rng.torch_state(network.device) if self.parts > 1 else None
        with batch.drawing(rows):
            query = network.query(pixels[rows])
            penalty = network.prompts.penalty(query)
            embeddings = network(pixels[rows], query, batch.patch_share)
        if state is not None and state != rng.torch_state(network.device):
            raise UserError(
                "The network draws random numbers from torch, so its result would depend on how a batch is split. "
                "Use dk.Dropout in place of nn.Dropout, or train in one process with accumulate=1."
            )
        return embeddings, penalty

    def _backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # a loss over pairs may find none in a batch
            self.scaler.scale(loss).backward()
        self.sums[-1] += loss.detach()

    def _checked(self, pixels: Tensor, batch: Batch) -> Tensor:
        config = batch.config
        shape = (len(batch), 3, config.image_size, config.image_size)
        if not isinstance(pixels, Tensor) or pixels.shape != shape or not pixels.is_floating_point():
            gave = f"{pixels.dtype} of shape {tuple(pixels.shape)}" if isinstance(pixels, Tensor) else type(pixels)
            raise UserError(f"augment={config.augment} must give floats from 0 to 1 of shape {shape}, not {gave}.")
        return pixels.to(self.network.device, torch.float32)


def _total(terms: list[Tensor | float], images: int) -> Tensor:
    """The sum over the images of terms that each hold a number for every image, or one for all."""
    for term in terms:
        if not isinstance(term, Tensor | int | float) or getattr(term, "shape", ()) not in ((), (1,), (images,)):
            gave = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
            raise UserError(
                f"A loss or penalty must be one number, or one for each of the {images} images, not {gave}."
            )
    return torch.as_tensor(sum(terms)).expand(images).sum()


def _is_per_image(term: object) -> bool:
    """A subclass may have added a term over pairs, so only a class's own word counts."""
    return vars(type(term)).get("per_image", False)


def _normalises_batches(loss: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm1d) for layer in loss.modules())
