"""A DataLoader whose workers all read one copy of the dataset.

Run it twice at once, as two training ranks would: only one of them loads the data.
"""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import tensorwell as tw


def load_digits() -> dict[str, np.ndarray]:
    """Stands for the slow part: noisy images whose brightness is their label."""
    random = np.random.default_rng(0)
    labels = random.integers(10, size=10_000)
    images = random.standard_normal((10_000, 28, 28), np.float32)
    images += labels[:, None, None]
    return {"images": images, "labels": labels}


class Digits(Dataset):
    """It holds handles, which reach a worker by reference under any start method."""

    def __init__(self, data: tw.Group) -> None:
        self.images, self.labels = data["images"], data["labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index].torch(copy=True), self.labels[index].item()


if __name__ == "__main__":
    with tw.open() as store:
        dataset = Digits(store.once("examples/digits", load_digits, key="v1"))
        seen = 0
        for images, labels in DataLoader(dataset, batch_size=250, shuffle=True, num_workers=2):
            assert torch.equal(images.mean((1, 2)).round().long(), labels)
            seen += len(labels)
    print(f"2 workers read {seen} samples, each with its own label")
    print("the dataset stays in the store as examples/digits, for the next run")
