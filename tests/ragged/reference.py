"""Naive recursive versions of padding and refolding, and strategies for nested lists."""

import math

import torch
from hypothesis import strategies as st

INTS = st.integers(-(2**63), 2**63 - 1) | st.integers(-9, 9)
SMALL = st.integers(-99, 99)
FLOATS = st.floats(width=32, allow_nan=False)
SIDES = st.sampled_from(["right", "left"])


def lists(items, depth, min_size=0, max_size=4):
    for _ in range(depth):
        items = st.lists(items, min_size=min_size, max_size=max_size)
    return items


def nested(items=SMALL, depths=(1, 4), min_size=0):
    """Lists whose numbers all lie at one depth."""
    return st.integers(*depths).flatmap(lambda depth: lists(items, depth, min_size, 4 if depth < 4 else 3))


def depth_of(data):
    return 1 + max(map(depth_of, data), default=0) if isinstance(data, list) else 0


def flat(data, levels=math.inf):
    """The items `levels` deep, or all numbers."""
    if levels == 0 or not isinstance(data, list):
        return [data]
    return [item for part in data for item in flat(part, levels - 1)]


def deep_map(fn, data, levels=math.inf):
    if levels == 0 or not isinstance(data, list):
        return fn(data)
    return [deep_map(fn, part, levels - 1) for part in data]


def widths(data, depth):
    return [max(map(len, flat(data, level)), default=0) for level in range(depth)]


def fill(data, shape, value, side="right"):
    if not shape:
        return data
    blank = value if len(shape) == 1 else []
    gap = [blank] * (shape[0] - len(data))
    return [fill(part, shape[1:], value, side) for part in (data + gap if side == "right" else gap + data)]


def mask(data, shape, side="right"):
    return fill(deep_map(lambda _: True, data, len(shape)), shape, False, side)


def refold(data, dims):
    """Keep the levels in `dims`, merging each other one into the next that is kept."""
    if not dims:
        return data
    return [refold(item, [dim - dims[0] - 1 for dim in dims[1:]]) for item in flat(data, dims[0] + 1)]


def dtype_of(numbers):
    kinds = set(map(type, numbers))
    return torch.float32 if float in kinds or not kinds else torch.int64 if int in kinds else torch.bool
