"""A pool of live containers, derived from one another, in which every leaf says which row it belongs to.

The oracle is a tensor of tags for each container, which goes through the same operations in torch alone. So it is a
view where torch makes one, and a write shows wherever torch shows it.
"""

import copy
import itertools
import math
import pickle

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch.utils._pytree import tree_map

from keyedbatch import BatchedDict, Column, Ragged
from tests.strategies import DEVICE, check_invariant, nest

SHIFT = 6  # Adding this to a tag keeps the lengths of its rows.


def run_of(tag):
    return [float(tag)] * (tag % 3)


def runs_of(tag):
    return [[tag] * (tag % 3), *[[tag]] * (tag % 2)]


def row_of(tag):
    """Maths changes the numbers but not the objects, so those show the tag's remainder only."""
    name = tag % SHIFT + SHIFT * (tag // 1000)
    inner = {"half": float(tag), "deep": runs_of(tag), "note": {"n": [name]}}
    return {"x": [tag, tag], "id": f"#{name}", "r": run_of(tag), "inner": inner}


def rows_of(tags):
    size, flat = tuple(tags.shape), tags.flatten().tolist()
    rows = [row_of(tag) for tag in flat]
    inner = {
        "half": tags.double(),
        "deep": Ragged(nest([row["inner"]["deep"] for row in rows], (1, *size)), dtype=torch.long),
        "note": Column(nest([row["inner"]["note"] for row in rows], (1, *size))),
    }
    leaves = {
        "x": torch.stack([tags, tags], -1)[None],
        "id": nest([row["id"] for row in rows], (1, *size)),
        "r": Ragged(nest([row["r"] for row in rows], (1, *size)), dtype=torch.float32),
        "inner": inner | {"half": inner["half"][None]},
    }
    return BatchedDict(leaves, (1, *size)).to(DEVICE)[0]


def same_tensors(tags):
    return tags


def new_tensors(tags):
    return tags.clone(memory_format=torch.contiguous_format)


def like_torch(tags):
    return tags.clone()


# What happens to a container, and what that is for its tags.
REBUILDS = {
    "copy": (lambda b: b.copy(), same_tensors),
    "union": (lambda b: b | {}, same_tensors),
    "reflected union": (lambda b: {"x": None} | b, same_tensors),
    "constructor": (BatchedDict, same_tensors),
    "select": (lambda b: b.select(*b), same_tensors),
    "keys": (lambda b: b.flatten_keys().rename(id="k").rename(k="id").unflatten_keys(), same_tensors),
    "moved key": (lambda b: b.rename("id", ("inner", "id")).rename(("inner", "id"), "id"), same_tensors),
    "apply": (lambda b: b.apply(lambda leaf: leaf), same_tensors),
    "tree_map": (lambda b: tree_map(lambda t: t, b), same_tensors),
    "detach": (lambda b: b.detach(), same_tensors),
    "idle cast": (lambda b: b.cpu(), same_tensors),
    "regrouped": (lambda b: b.with_batch_dims(min(b.ndim, 1)).with_batch_dims(b.ndim), same_tensors),
    "clone": (lambda b: b.clone(), like_torch),
    "cast": (lambda b: b.double(), None),
    "maths": (lambda b: +b, like_torch),
    "apply anew": (lambda b: b.apply(lambda leaf: leaf.clone()), like_torch),
    "tree_map anew": (lambda b: tree_map(torch.clone, b), like_torch),
    "deepcopy": (copy.deepcopy, like_torch),
    "pickle": (lambda b: pickle.loads(pickle.dumps(b)), new_tensors),
}
# A single row holds bare values, which cannot take their source along.
FROM_ITEMS = {
    "keywords": lambda b: BatchedDict(**b, batch_size=b.batch_size),
    "items": lambda b: type(b)(b.items()),
    "to_dict": lambda b: BatchedDict(b.to_dict(), b.batch_size),
}
VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.flatten(),
    lambda t: t.reshape(t.shape[::-1]),
    lambda t: t.unsqueeze(1),
    lambda t: t.squeeze(),
    lambda t: t.split(2)[-1],
    lambda t: t.chunk(2, -1)[0],
    lambda t: t.unbind(-1)[-1],
    lambda t: t.unbind()[0],
    lambda t: t.narrow(-1, 0, 1),
    lambda t: t.expand(2, *t.shape),
]


def is_expanded(tags):
    return any(stride == 0 and size > 1 for stride, size in zip(tags.stride(), tags.shape))


class Pool(RuleBasedStateMachine):
    @initialize(size=st.sampled_from([(4,), (3, 2), (2, 3), (2, 2, 2)]))
    def start(self, size):
        self.counter = itertools.count(1)
        tags = self.new_tags(size)
        self.pool = [(rows_of(tags), tags)]

    def new_tags(self, size):
        tags = [1000 * next(self.counter) + number * 5 % SHIFT for number in range(math.prod(size))]
        return torch.tensor(tags).view(size)

    def pick(self, data, condition=lambda tags: True):
        members = [member for member in self.pool if condition(member[1])]
        return members[data.draw(st.integers(0, len(members) - 1))] if members else (None, None)

    def index(self, data, size):
        items, listed = [], False
        for n in size[: data.draw(st.integers(1, len(size)))]:
            starts = st.integers(0, n - 1)
            options = [st.integers(-n, n - 1), st.builds(slice, starts, st.none(), st.sampled_from([None, 2]))]
            options.append(st.builds(slice, st.integers(1, n)))
            if not listed:
                options.append(st.lists(starts, min_size=1, unique=True))
            items.append(data.draw(st.one_of(options)))
            listed = listed or isinstance(items[-1], list)
        return items[0] if len(items) == 1 else tuple(items)

    @rule(data=st.data())
    def take(self, data):
        b, tags = self.pick(data, lambda tags: tags.ndim > 0)
        if b is not None:
            index = self.index(data, tags.shape)
            is_view = tags[index]._base is not None
            self.keep(b[index], tags[index], is_view)

    def keep(self, b, tags, is_view):
        if not is_view:  # The strides of a copy decide whether later reshapes are views, so settle them.
            b, tags = b.contiguous(), tags.contiguous()
        self.pool.append((b, tags))

    @rule(data=st.data(), view=st.sampled_from(VIEWS))
    def view(self, data, view):
        b, tags = self.pick(data, lambda tags: 0 < tags.ndim < 4 and tags.numel() < 20)
        if b is not None:
            self.keep(view(b), view(tags), view(tags).untyped_storage() is tags.untyped_storage())

    @rule(data=st.data(), name=st.sampled_from(sorted(REBUILDS)))
    def rebuild(self, data, name):
        b, tags = self.pick(data)
        rebuild, for_tags = REBUILDS[name]
        for_tags = for_tags or (same_tensors if b["r"].dtype is torch.float64 else like_torch)
        self.keep(rebuild(b), for_tags(tags), for_tags is same_tensors)

    @rule(data=st.data(), name=st.sampled_from(sorted(FROM_ITEMS)))
    def rebuild_from_items(self, data, name):
        b, tags = self.pick(data, lambda tags: tags.ndim > 0)
        if b is not None:
            self.pool.append((FROM_ITEMS[name](b), tags))

    @rule(data=st.data(), as_lists=st.booleans())
    def write_new_rows(self, data, as_lists):
        b, tags = self.pick(data, lambda tags: tags.ndim > 0 and not is_expanded(tags))
        if b is not None:
            index = self.index(data, tags.shape)
            new = self.new_tags(tags[index].shape)
            b[index] = row_of(new.item()) if as_lists and new.ndim == 0 else rows_of(new)
            tags[index] = new

    @rule(data=st.data())
    def write_rows_from_the_pool(self, data):
        b, tags = self.pick(data, lambda tags: tags.ndim > 0 and not is_expanded(tags))
        if b is not None:
            index = self.index(data, tags.shape)
            rows, new = self.pick(data, lambda other: other.shape in (tags[index].shape, ()))
            if rows is not None and (new.ndim > 0 or tags[index].ndim == 0):
                b[index], tags[index] = rows, new.clone()

    @rule(data=st.data())
    def write_through_a_single_row(self, data):
        b, tags = self.pick(data, lambda tags: tags.ndim == 0 and tags._base is not None)
        if b is not None:
            new = self.new_tags((2,))[1] if data.draw(st.booleans()) else tags + 6000
            b.copy_(rows_of(new))
            tags.copy_(new)

    @rule(data=st.data())
    def add_in_place(self, data):
        b, tags = self.pick(data, lambda tags: not is_expanded(tags) and tags.remainder(1000).max() < 900)
        if b is not None:
            b += SHIFT
            tags += SHIFT

    @rule(data=st.data())
    def drop(self, data):
        if len(self.pool) > 1:
            del self.pool[data.draw(st.integers(0, len(self.pool) - 1))]

    @invariant()
    def rows_are_whole_and_as_torch_shows_them(self):
        for b, tags in self.pool:
            check_invariant(b)
            assert b.tolist() == nest([row_of(tag) for tag in tags.flatten().tolist()], tags.shape)


TestPool = Pool.TestCase
TestPool.settings = settings(stateful_step_count=25)
