"""`Keyed`: a function of tensors as a module of containers."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._core.node import SHAPED
from keyedbatch._rules.errors import listed, show
from keyedbatch._rules.keys import Key, Path, as_path

Keys: TypeAlias = Key | list[Any] | Mapping[str, Key]


class Keyed(torch.nn.Module):
    """Call `fn` on some keys of a container, and return a new container with the results under others.

    Args:
        fn: A module, whose parameters become this one's, or any function.
        inputs: A key or path, a list of them for several arguments, or a dict of them by keyword.
        outputs: A key or path for the whole result, a list of them for the items of a tuple, where `None` drops an
            item, or a dict of them by the names in a mapping that `fn` returns.

    >>> encode = kb.Keyed(torch.nn.Linear(3, 8), "obs", "hidden")
    >>> choose = kb.Keyed(lambda hidden: hidden.max(-1), "hidden", ["score", ("action", "index")])
    >>> list(torch.nn.Sequential(encode, choose)(BatchedDict(obs=torch.ones(4, 3))).flatten_keys())
    ['obs', 'hidden', 'score', 'action.index']
    """

    def __init__(self, fn: Callable[..., Any], inputs: Keys, outputs: Keys) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"expected a module or function first, found {fn!r:.60}")
        self.fn, self.inputs, self.outputs = fn, inputs, outputs
        self._keywords = {name: as_path(key) for name, key in inputs.items()} if isinstance(inputs, Mapping) else {}
        self._arguments = [] if isinstance(inputs, Mapping) else [as_path(key) for key in _as_list(inputs)]
        # Each new path, and the position or name of its value in the result.
        parts = outputs.items() if isinstance(outputs, Mapping) else enumerate(_as_list(outputs))
        self._targets: list[tuple[Path, Any]] = [(as_path(key), part) for part, key in parts if key is not None]
        if len(dict(self._targets)) != len(self._targets):
            raise ValueError(f"outputs repeat a key, so a result would be lost: {outputs}")

    def forward(self, batch: Mapping[str, Any]) -> Any:
        source = batch if isinstance(batch, BatchedDict) else BatchedDict(batch)
        keywords = {name: source[path] for name, path in self._keywords.items()}
        parts = self._parts(self.fn(*[source[path] for path in self._arguments], **keywords))
        result = source.copy()
        for path, part in self._targets:
            result._set(path, parts[part])
        return result

    def _parts(self, returned: Any) -> Any:
        """What `fn` returned, as something that `_targets` can index."""
        if isinstance(self.outputs, Mapping):
            if not isinstance(returned, Mapping) or not all([name in returned for name in self.outputs]):
                found = listed(map(repr, returned)) if isinstance(returned, Mapping) else type(returned).__name__
                raise ValueError(f"outputs expect a mapping with {listed(map(repr, self.outputs))}, found {found}")
            return returned
        is_several = isinstance(returned, (tuple, list))
        # Under one listed key, a list of objects is a column, and a list of tensors is several results.
        are_results = is_several and (isinstance(returned, tuple) or any([isinstance(x, SHAPED) for x in returned]))
        if not isinstance(self.outputs, list) or (len(self.outputs) == 1 and not are_results):
            if type(returned) is tuple:
                raise ValueError(
                    f"the function returned a tuple, but outputs is the one key {show(as_path(self.outputs))}; list a "
                    "key for each item, as in ['a', 'b']"
                )
            return [returned]
        if not is_several or len(returned) != len(self.outputs):
            found = f"{len(returned)} items" if is_several else f"one {type(returned).__name__}"
            raise ValueError(f"outputs list {len(self.outputs)} keys, but the function returned {found}")
        return returned

    def extra_repr(self) -> str:
        return f"{self.inputs!r} -> {self.outputs!r}"


def _as_list(keys: Any) -> list[Any]:
    return keys if isinstance(keys, list) else [keys]
