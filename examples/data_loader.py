"""A DataLoader whose workers all read one copy of a dataset of texts.

Run it twice at once, as two training ranks would: only one of them loads the data.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import tensorwell as tw

COUNT = 10_000
WORDS = ["a", "tensor", "is", "shared", "by", "every", "worker", "naïvely"]


def sentences() -> Iterator[dict[str, Any]]:
    """Stands for the slow part: reading and tokenizing. They are never all in private memory."""
    random = np.random.default_rng(0)
    for number in range(COUNT):
        tokens = random.integers(len(WORDS), size=1 + number % 40)
        yield {"text": " ".join(WORDS[token] for token in tokens), "tokens": tokens}


def load_corpus() -> dict[str, Any]:
    return {"sentences": tw.records(sentences()), "lengths": 1 + np.arange(COUNT) % 40}


class Corpus(Dataset):
    """Records and handles reach a worker by reference, under any start method."""

    def __init__(self, data: tw.Group) -> None:
        self.sentences, self.lengths = data["sentences"], data["lengths"]

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor, int]:
        sentence = self.sentences[index]
        return sentence["text"], torch.from_numpy(sentence["tokens"]), self.lengths[index].item()


def pad(batch: list[tuple[str, torch.Tensor, int]]) -> tuple[Any, torch.Tensor, torch.Tensor]:
    texts, tokens, lengths = zip(*batch, strict=True)
    return texts, pad_sequence(tokens, batch_first=True, padding_value=-1), torch.tensor(lengths)


if __name__ == "__main__":
    with tw.open() as store:
        dataset = Corpus(store.once("examples/corpus", load_corpus, key="v1"))
        loader = DataLoader(dataset, batch_size=250, shuffle=True, num_workers=2, collate_fn=pad)
        seen = 0
        for texts, tokens, lengths in loader:
            assert torch.equal((tokens >= 0).sum(1), lengths)
            assert [len(text.split()) for text in texts] == lengths.tolist()
            seen += len(texts)
    print(f"2 workers read {seen} samples, each with its own text and tokens")
    print("the dataset stays in the store as examples/corpus, for the next run")
