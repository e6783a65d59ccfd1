"""Compile a model that takes a BatchedDict with a Ragged leaf into a package that C++ can run.

    python export.py model.pt2

The package takes flat tensors, in the order that this script prints. A Ragged is its values, then its lengths.
"""

import argparse

import torch
from torch import nn
from torch.utils import _pytree as pytree

import keyedbatch as kb

FEATURES = 4


class Model(nn.Module):
    """Score samples that each have a weight and any number of points."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh())
        self.head = nn.Linear(16, 2)

    def forward(self, batch):
        points = batch["points"]
        encoded = points.with_values(self.encode(points.values))
        result = kb.BatchedDict(scores=self.head(encoded.pool("mean")), peak=encoded.pool("max").amax(-1))
        return result * batch["weight"]


def make_model():
    torch.manual_seed(0)
    return Model().eval()


def make_batch(lengths):
    """The samples that main.cpp makes for the same lengths."""
    samples = [
        {"points": (torch.arange(length * FEATURES).view(length, FEATURES) + number).sin(), "weight": number + 1.0}
        for number, length in enumerate(lengths)
    ]
    return kb.collate(samples, ragged=["points"])


def flat_names(tree):
    return [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(tree)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="where to write the .pt2 file")
    package = parser.parse_args().package

    model, batch = make_model(), make_batch([3, 1, 5])
    samples, points = torch.export.Dim("samples"), torch.export.Dim("points")
    shapes = torch.export.ShapesCollection()
    shapes[batch["points"].values] = {0: points}
    shapes[batch["points"].lengths[0]] = {0: samples}
    shapes[batch["weight"]] = {0: samples}
    program = torch.export.export(model, (batch,), dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=package)
    print("inputs:", *flat_names(batch))
    print("outputs:", *flat_names(model(batch)))


if __name__ == "__main__":
    main()
