"""Every public operation as an expression, for the sweep and the growth check.

`x` and `y` are containers of batch size (rows, 4), and `o` and `u` are written to. Where tensordict spells an operation
differently, its spelling follows a `#`.
"""

import copy
import pickle

import torch

EXPRESSIONS = """
type(x)(plain, x.batch_size)
x[key]
x.get(key)
key in x # key in x.keys(True)
u[key] = leaf
u.update(y)
x.copy()
x.batch_size
x.device
x.with_batch_dims(1) # w = x.copy(); w.batch_size = x.batch_size[:1]
x[1]
x[1:3]
x[:, 1]
x[..., None]
x[index]
x[[0, 2]]
x[index, index % 4]
x[mask]
x[mask[:, 0]]
o[1] = row
o[1:3] = two
o[index] = picked
o[mask] = 0
x.index_select(0, index) # x[index]
x.narrow(0, 1, 2) # x[1:3]
x.masked_select(mask)
torch.masked_select(x, mask)
x.masked_fill(mask, 0)
x.where(mask, y)
torch.where(mask, x, y)
torch.cat([x, y])
torch.cat([x, y], 1)
torch.stack([x, y])
torch.stack([x, y], 2)
torch.cat([x, y], out=double)
torch.stack([x, y], out=pair)
x.split(2, 1)
torch.split(x, 2, 1)
x.chunk(2)
x.tensor_split(2)
x.unbind(1)
torch.unbind(x, 1)
x.gather(1, picks)
torch.gather(x, 1, picks)
x.scatter(1, picks, y)
x.take_along_dim(picks, 1) # x.gather(1, picks)
x.view(-1)
x.reshape(4, -1)
x.flatten()
torch.flatten(x)
x.unflatten(1, (2, 2))
x.squeeze()
x.unsqueeze(0)
torch.unsqueeze(x, 0)
x.permute(1, 0)
torch.permute(x, (1, 0))
x.transpose(0, 1)
x.movedim(0, 1)
x.expand(2, *x.shape)
x.repeat(2, 1)
x.repeat_interleave(2, 0)
x.flip(0)
torch.flip(x, [0])
x.roll(1, 0)
x.numel()
x.select(key)
x.exclude(key)
x.rename(key, "new") # x.copy().rename_key_(key, "new")
x.flatten_keys()
flat.unflatten_keys()
list(x.leaves()) # list(x.items(True, True))
x.to_dict()
x.numpy()
x.apply(torch.neg)
x.apply(torch.add, y)
x.named_apply(lambda path, t: t)
x + y
x * 2
2 - x
x * weights
x < y
torch.add(x, y)
x.exp()
torch.exp(x)
torch.nn.functional.relu(x) # x.apply(torch.relu)
x.clamp(0, 1)
x.lerp(y, 0.5)
o.add_(y)
o.mul_(1.0)
x == z # (x == z).all()
x.allclose(z) # tensordict.assert_close(x, z)
x.sum(0)
torch.sum(x, 0)
x.mean()
x.std(1)
x.amax(0)
x.argmax(0)
x.norm()
x.sum(reduce=True)
x.all()
x.any(0)
x.to("cpu")
x.to(torch.float64)
x.half()
x.contiguous()
x.clone()
torch.clone(x)
x.detach()
o.requires_grad_(False)
o.copy_(y)
o.zero_()
x.new_zeros(3, 4)
torch.zeros_like(x)
x.nbytes # x.bytes()
copy.deepcopy(x)
pickle.loads(pickle.dumps(x))
repr(x)
""".strip().splitlines()


def bind(expression, names):
    """The expression as a function."""
    scope = dict(names)
    exec(f"def run():\n    {expression.strip()}", scope)
    return scope["run"]


def operands(build, plain, rows):
    """The names that the expressions use. `build(plain, batch_size)` makes a container."""
    x = build(plain, [rows, 4])
    key, leaf = next(iter(plain.items()))
    while isinstance(leaf, dict):
        inner, leaf = next(iter(leaf.items()))
        key = (*([key] if isinstance(key, str) else key), inner)
    generator = torch.Generator().manual_seed(0)
    index = torch.randperm(rows, generator=generator)[: max(rows // 8, 2)]
    return {
        **{module.__name__: module for module in (torch, copy, pickle)},
        **{
            "x": x,
            "y": x.clone(),
            "z": x.clone(),
            "o": x.clone(),
            "u": x.clone(),
            "plain": plain,
            "flat": x.flatten_keys(),
            "key": key,
            "leaf": leaf.clone(),
        },
        **{"row": x[0].clone(), "two": x[:2].clone(), "picked": x[index].clone(), "index": index},
        **{"double": torch.cat([x, x]), "pair": torch.stack([x, x]).contiguous()},
        "mask": torch.rand(rows, 4, generator=generator) < 0.3,
        "picks": torch.randint(4, (rows, 2), generator=generator),
        "weights": torch.rand(rows, 4, generator=generator),
    }
