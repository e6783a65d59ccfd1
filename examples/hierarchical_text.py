"""Tell which chapter of Python's built-in help a paragraph comes from, by reading its characters.

A paragraph is sentences of words of characters. The model pools characters into words, words into sentences, and
sentences into the paragraph. Each step pads only the level that it reads.

    python examples/hierarchical_text.py [paragraphs]
"""

import functools
import random
import re
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import keyedbatch as kb

CHAPTERS = ["compound", "debugger", "formatstrings", "specialnames", "string-methods", "types"]


def read_samples() -> list[dict]:
    """One sample for each distinct paragraph of at least 12 words, in a fixed random order."""
    samples = {}
    for label, chapter in enumerate(CHAPTERS):
        for paragraph in topics[chapter].split("\n\n"):
            sentences = [re.findall(r"\w+", sentence) for sentence in re.split(r"\.\s", paragraph.lower())]
            chars = [[list(word.encode()) for word in words] for words in sentences if words]
            if sum(map(len, chars)) >= 12:
                text = " ".join(paragraph.split())
                samples[text] = {"chars": chars, "label": label, "text": text}
    return random.Random(0).sample(list(samples.values()), len(samples))


class Level(nn.Module):
    """Convolve along the innermost level of a `Ragged`, then pool that level away."""

    def __init__(self, inputs: int, outputs: int, kernel: int):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, padding="same")
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x: kb.Ragged, how: str):
        dims = (-2, -1)  # All words by characters, or all sentences by words, whichever paragraph they are from.
        x = x.with_padded(self.conv(x.padded(dims=dims).mT).mT, dims)
        return x.with_values(self.norm(x.values)).relu().pool(how)  # `values` has no padding to skew the statistics.


class Model(nn.Module):
    def __init__(self, width: int = 128):
        super().__init__()
        self.embed = nn.Embedding(256, 16)
        self.to_words = Level(16, width, kernel=5)
        self.to_sentences = Level(width, width, kernel=1)
        self.classify = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, len(CHAPTERS)))

    def forward(self, chars: kb.Ragged) -> torch.Tensor:
        words = self.to_words(chars.with_values(self.embed(chars.values)), "max")
        sentences = self.to_sentences(words, "max")
        return self.classify(sentences.pool("mean"))


def main(size: int | None = None, epochs: int = 12) -> tuple[float, float]:
    """Use `size` paragraphs, by default all. Return the held-out accuracy of the model and of the majority label."""
    torch.manual_seed(0)
    samples = read_samples()[:size]
    held_out = len(samples) // 5
    collate = functools.partial(kb.collate, ragged=["chars"])
    test, train = collate(samples[:held_out]), samples[held_out:]
    loader = DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate)
    print(f"{len(train)} paragraphs to train on, and held out:\n{test}")

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * len(loader))
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            loss = F.cross_entropy(model(batch["chars"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch + 1:2}: loss {total / len(loader):.3f}")

    with torch.no_grad():
        test["guess"] = model.eval()(test["chars"]).argmax(-1)
    right = test["guess"] == test["label"]
    for row in test[~right][:3].rows():  # The text follows its rows, as the tensors do.
        print(f"took {CHAPTERS[row['label']]} for {CHAPTERS[row['guess']]}: {row['text']:.60}...")
    majority = torch.tensor([sample["label"] for sample in train]).mode().values
    accuracy, baseline = right.float().mean().item(), (test["label"] == majority).float().mean().item()
    print(f"held-out accuracy {accuracy:.0%}, majority baseline {baseline:.0%}")
    return accuracy, baseline


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
