"""Every public operation as an expression, for the sweep and the growth check.

`x` and `y` are containers of batch size (rows, 4), and `o` and `u` are written to. Where tensordict spells an operation
differently, its spelling follows a `#`. Each method that torch has as a function is also timed as that function.
"""

import copy
import pickle
import re

import torch

import keyedbatch as kb
from keyedbatch._ops.dispatch import METHODS
from keyedbatch._pointwise import Pointwise

_CONTAINER = """
type(x)(plain, size)
type(x).fromkeys(["a", "b"], leaf)
x[key]
x.get(key)
key in x # key in x.keys(True)
list(x.keys())
list(x.values())
list(x.items())
u[key] = leaf
u["new"] = leaf; u.pop("new")
u["new"] = leaf; u.popitem()
u.setdefault(key, leaf)
u.update(y)
u.update(plain)
x | y # x.copy().update(y)
x.copy()
x.copy().clear()
x.batch_size
x.shape
x.size(0)
x.batch_dims
x.ndim
x.names
x.device
x.with_batch_dims(1) # w = x.copy(); w.batch_size = x.batch_size[:1]
x[1]
x[1:3]
x[:, 1]
x[..., None]
x[index]
x[[0, 2]]
x[index, across]
x[mask]
x[mask[:, 0]]
o[1] = row
o[1:3] = two
o[:, 1] = side
o[index] = picked
o[mask] = 0
x.rows()[1] # x[1]
list(x.batches(size[0] // 2)) # x.split(size[0] // 2)
x.index_select(0, index) # x[index]
x.narrow(0, 1, 2) # x[1:3]
x.masked_select(mask)
x.masked_fill(mask, 0)
x.where(mask, y)
torch.where(mask, x, y)
torch.cat([x, y])
torch.cat([x, y], 1)
kb.cat([x, y]) # torch.cat([x, y])
torch.stack([x, y])
torch.stack([x, y], 2)
kb.stack([x, y]) # torch.stack([x, y])
torch.cat([x, y], out=double)
torch.stack([x, y], out=pair)
x.split(2, 1)
x.chunk(2)
x.tensor_split(2)
x.unbind(1)
x.gather(1, picks)
u.gather(1, order, inplace=True) # u.update(u.gather(1, order))
x.scatter(1, picks, y) # x.apply(lambda a, b: a.scatter(1, over(picks, a), b), y)
x.take_along_dim(picks, 1) # x.gather(1, picks)
x.view(-1)
x.reshape((4, -1))
x.flatten()
x.unflatten(1, (2, 2))
x.squeeze()
single.squeeze(0)
x.unsqueeze(0)
x.permute((1, 0))
x.transpose(0, 1)
x.movedim(0, 1)
x.expand(2, *size)
x.repeat(2, 1)
x.repeat_interleave(2, 0)
x.flip((0,))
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
few.tolist()
x.apply(torch.clone)
x.apply(torch.add, y)
x.named_apply(lambda path, t: t)
x + y
x * 2
2 - x
x * weights
x < y
o += y
o *= 1
o *= one
torch.nn.functional.relu(x) # x.apply(torch.nn.functional.relu)
x == z # (x == z).all()
x.equal(z) # (x == z).all()
x.allclose(z) # tensordict.assert_close(x, z)
kb.assert_close(x, z) # tensordict.assert_close(x, z)
x.sum(0)
x.sum(reduce=True)
x.mean()
x.prod(1)
x.std(1)
x.var(1)
x.amax(0)
x.amin(0)
x.argmax(0) # x.apply(lambda t: t.argmax(0), batch_size=[4])
x.argmin(0) # x.apply(lambda t: t.argmin(0), batch_size=[4])
x.norm()
x.all()
x.any(0)
x.to("cpu")
x.to(torch.float64)
x.cpu()
x.float()
x.double()
x.half()
x.bfloat16()
x.contiguous()
x.clone()
x.detach()
shared.share_memory_()
o.requires_grad_(False)
x.grad
o.copy_(y)
o.zero_()
o.fill_(1) # o.apply_(lambda t: t.fill_(1))
x.padded() # x.copy()
x.pad_runs([1, size[0] - 1]) # torch.stack([x[:-1], x[1:]])
x.windows(index, range(4)) # x[(index[:, None] + torch.arange(4)).clamp(max=size[0] - 1)]
x.new_zeros(3, 4)
x.new_empty(3, 4)
x.nbytes # x.bytes()
copy.deepcopy(x)
pickle.loads(pickle.dumps(x))
repr(x)
"""

# `r` is a `Ragged` of floats with three levels, and `flat` has two. These have no counterpart in tensordict.
RAGGED = """
kb.Ragged(nested)
kb.Ragged.from_lengths(r.values, *r.lengths)
kb.Ragged.from_jagged(flat.to_jagged())
r.batch_size, r.ndim, r.names, r.dtype, r.device, r.offsets
r[1]
r[1:-1]
r[order]
r[r > 0.5]
r.clone()[1] = r[0]
kb.Ragged.cat([r, r])
kb.Ragged.stack([r, r])
torch.cat([r, r])
r + r
r.exp()
torch.exp(r)
torch.clone(r)
r.padded(dims=(0, 2))
r.mask()
r.with_values(r.values)
r.with_padded(padded)
r.pool("mean")
r[:, :1]
r[:, :, 1:]
r.narrow(1, 0, 0)
torch.narrow(r, 1, 0, 0)
r.unsqueeze(-1).squeeze(-1)
r.unbind(), r.split(2)
r[..., None].gather(-1, r[..., None].long() * 0)
r.flip(2)
torch.flip(r, [2])
torch.cat([r, r], 2)
r * r.amax(2, keepdim=True)
r.where(r > 0.5, 0)
torch.where(r > 0.5, r, 0)
r.masked_fill(r > 0.5, 0)
r.clone().masked_fill_(r > 0.5, 0)
r.sum(2), r.mean(2), r.amin(2), r.any(2), r.all(2), r.logsumexp(2)
torch.sum(r, 2), torch.mean(r, 2), torch.amin(r, 2), torch.any(r, 2), torch.all(r, 2), torch.logsumexp(r, 2)
r.argmax(), r.argmin()
r.cumsum(2), r.softmax(2), r.log_softmax(2)
r.positions(), r.row_ids()
kb.Ragged.from_padded(padded, padded > 0)
r.long().int().short().char().byte().bool()
r.clone().share_memory_()
r.tolist()
r.to(torch.float64)
r.cpu().float().double().half().bfloat16().detach()
""".strip().splitlines()

_ARGUMENTS = {
    "y": """add atan2 copysign div eq float_power floor_divide fmax fmin fmod ge gt heaviside hypot isclose ldexp le
        logaddexp logaddexp2 logical_and logical_or logical_xor lt maximum minimum mul ne nextafter remainder sub
        true_divide xlogy bitwise_and bitwise_or bitwise_xor gcd lcm""",
    "2": "pow clamp_max clamp_min full_like randint_like bitwise_left_shift bitwise_right_shift",
    "0, 1": "clamp clip",
    "y, 0.5": "lerp",
    "y, z": "addcdiv addcmul",
}


def _pointwise(name):
    """The expression for a pointwise method. Where tensordict lacks it, ours is timed alone."""
    arguments = next((text for text, names in _ARGUMENTS.items() if name.rstrip("_") in names.split()), "")
    on = "o" if name.endswith("_") else "x"
    if name.startswith("bitwise") or name in ("gcd", "lcm"):
        on, arguments = "whole", arguments.replace("y", "whole")
    return f"{on}.{name}({arguments})"


def _cases(lines):
    """Each expression with the ways to spell it for tensordict, best first."""
    cases = {}
    for line in lines:
        ours, _, theirs = map(str.strip, line.partition("#"))
        call = re.fullmatch(r"(\w+)\.(\w+)\(([^=]*)\)", ours)
        pointwise = call is not None and hasattr(Pointwise, call[2])
        cases[ours] = [ours, theirs] if pointwise and theirs else [theirs or ours]
        if call and (call[2] in METHODS or (pointwise and hasattr(torch, call[2]))):
            function = f"torch.{call[2]}({', '.join(filter(None, call.group(1, 3)))})"
            cases[function] = [function, *cases[ours]] if pointwise or not theirs else cases[ours]
    return cases


CONTAINER = _cases(_CONTAINER.strip().splitlines())
POINTWISE = _cases(_pointwise(name) for name in vars(Pointwise) if not name.startswith("_"))


def bind(expression, names):
    """The expression as a function."""
    scope = dict(names)
    exec(f"def run():\n    global o\n    {expression}", scope)
    return scope["run"]


def _over(index, leaf):
    return index if leaf.ndim == 2 else index[..., None].expand(-1, -1, leaf.shape[2])


def operands(build, plain, rows):
    """The names that the expressions use. `build(plain, batch_size)` makes a container."""
    x = build(plain, [rows, 4])
    key, leaf = next(iter(plain.items()))
    generator = torch.Generator().manual_seed(0)
    index = torch.randperm(rows, generator=generator)[: max(rows // 8, 2)]
    return {
        **{"torch": torch, "copy": copy, "pickle": pickle, "kb": kb, "over": _over},
        **{name: x.clone() for name in ("y", "z", "o", "u", "shared")},
        **{"x": x, "plain": plain, "size": x.batch_size, "flat": x.flatten_keys(), "key": key, "leaf": leaf.clone()},
        **{"row": x[0].clone(), "two": x[:2].clone(), "side": x[:, 0].clone(), "picked": x[index].clone()},
        **{"few": x[:16], "single": x[:1], "whole": x.to(torch.int64), "index": index, "across": index % 4},
        **{"double": torch.cat([x, x]), "pair": torch.stack([x, x]).clone()},
        "mask": torch.rand(rows, 4, generator=generator) < 0.3,
        "picks": torch.randint(4, (rows, 2), generator=generator),
        "order": torch.rand(rows, 4, generator=generator).argsort(1),
        "one": torch.ones(()),
        "weights": torch.rand(rows, 4, generator=generator),
    }


def ragged_operands(nested):
    r = kb.Ragged(nested)
    order = torch.randperm(len(r))
    return dict(torch=torch, kb=kb, nested=nested, r=r, flat=r.pool("sum"), padded=r.padded(), order=order)  # noqa: C408
