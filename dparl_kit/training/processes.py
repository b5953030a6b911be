"""The processes that `torchrun` started, or this one alone."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor
from torch import distributed as dist


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        if not dist.is_available() or (int(os.environ.get("WORLD_SIZE", 1)) == 1 and not dist.is_initialized()):
            return cls()
        if not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            # Generous, because some wait while others fill the image cache.
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
            atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        """The main process alone writes and reports."""
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather[T](self, value: T) -> list[T]:
        """Everyone's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast[T](self, value: T) -> T:
        """The main process's value."""
        return self.gather(value)[0]

    def barrier(self) -> None:
        self.gather(None)

    @contextmanager
    def leaving_on_failure(self) -> Iterator[None]:
        """After a failure, skip the orderly shutdown at exit, in which NCCL would wait for the other processes."""
        try:
            yield
        except BaseException:
            if self.size > 1:
                atexit.unregister(dist.destroy_process_group)
            raise
