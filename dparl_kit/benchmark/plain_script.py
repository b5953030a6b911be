"""What one would write without the kit: LoRA, ArcFace and scoring with timm, peft and pytorch-metric-learning.

This is the benchmark's other side, so it imports nothing from the kit. The weights are random.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import cast

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

LORA_LAYERS = {"qkv": ["attn.qkv"], "all": ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]}


def has_metric_learning() -> bool:
    return find_spec("pytorch_metric_learning") is not None


class Photos(Dataset):
    def __init__(self, paths: Sequence[str], size: int, steps: list[Callable]) -> None:
        self.paths = paths
        self.size = size
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.paths[index]) as image:
            image.draft("RGB", (2 * self.size, 2 * self.size))  # a large JPEG file decodes at a fraction of its size
            return self.transform(image.convert("RGB")), index


class Script:
    def __init__(self, backbone: str, size: int, device: torch.device, bfloat16: bool) -> None:
        self.model = timm.create_model(backbone, num_classes=0, img_size=size).to(device)
        self.width = cast(int, self.model.num_features)
        self.size = size
        self.device = device
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=bfloat16)
        self.on_gpu = device.type != "cpu"

    def train(
        self, paths: Sequence[str], labels: Tensor, batch_size: int, lora_rank: int, lora_layers: str
    ) -> Iterator[int]:
        """Train for as long as the caller iterates, and yield the number of images after each step."""
        import peft

        lora = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=LORA_LAYERS[lora_layers])
        model = peft.get_peft_model(self.model, lora).train()
        criterion = _loss(int(labels.max()) + 1, self.width).to(self.device)
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        optimiser = torch.optim.Adam([*trainable, *criterion.parameters()], lr=1e-3)

        photos = Photos(paths, self.size, [transforms.RandomResizedCrop(self.size), transforms.RandomHorizontalFlip()])
        endless = RandomSampler(photos, replacement=True, num_samples=10**9)
        for pixels, rows in self._loader(photos, batch_size, endless):
            with self.autocast:
                embeddings = model(pixels.to(self.device, non_blocking=True))
            loss = criterion(embeddings.float(), labels[rows].to(self.device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield len(pixels)

    @torch.no_grad()
    def embed(self, paths: Sequence[str]) -> np.ndarray:
        """The bare backbone costs the same as one whose LoRA has been merged into it."""
        self.model.eval()
        photos = Photos(paths, self.size, [transforms.Resize(self.size), transforms.CenterCrop(self.size)])
        batches = []
        for pixels, _ in self._loader(photos, batch_size=64):
            with self.autocast:
                batches.append(self.model(pixels.to(self.device, non_blocking=True)))
        return F.normalize(torch.cat(batches).float()).cpu().numpy()

    def _loader(self, photos: Photos, batch_size: int, sampler: RandomSampler | None = None) -> DataLoader:
        workers = min(8, os.cpu_count() or 1) if self.on_gpu else 0  # on a CPU, the model needs every core
        return DataLoader(
            photos, batch_size, sampler=sampler, num_workers=workers, pin_memory=self.device.type == "cuda"
        )


def score(embeddings: Tensor, labels: Tensor) -> dict[str, float]:
    """Recall@1 and MAP@R, from dot products: the embeddings have unit length."""
    from pytorch_metric_learning.distances import DotProductSimilarity
    from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN

    calculator = AccuracyCalculator(
        include=("precision_at_1", "mean_average_precision_at_r"),
        k="max_bin_count",
        device=embeddings.device,
        knn_func=CustomKNN(DotProductSimilarity(normalize_embeddings=False), batch_size=1024),
    )
    return calculator.get_accuracy(embeddings, labels)


def _loss(classes: int, width: int) -> nn.Module:
    if has_metric_learning():
        from pytorch_metric_learning.losses import ArcFaceLoss

        return ArcFaceLoss(classes, width)
    return CosineSoftmax(classes, width)


class CosineSoftmax(nn.Module):
    """ArcFace without its margin, for a machine that lacks pytorch-metric-learning."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(classes, width))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(32 * F.normalize(embeddings) @ F.normalize(self.prototypes).T, labels)
