"""PyTorch's DataLoader, and LibTorch's stream sampler."""

from typing import TYPE_CHECKING, Any

from feedline.compat.torch.stream_sampler import BatchSize, StreamSampler

if TYPE_CHECKING:
    from feedline.compat.torch.dataloader import DataLoader
else:

    def __getattr__(name: str) -> Any:
        if name != "DataLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from feedline.compat.torch.dataloader import DataLoader  # Only this one needs PyTorch.

        return DataLoader


__all__ = ["BatchSize", "DataLoader", "StreamSampler"]
