"""Collate rows that one container or `Buffer` has fetched, by reading them as one batch.

That is about ten times quicker than taking each row apart and joining it again.
"""

from torch import Tensor

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._collate.options import Options, Rule
from keyedbatch._core.node import leaves_of, nodes_of
from keyedbatch._ragged.ragged import Ragged
from keyedbatch._rules.by_key import mask_path


def padded_whole(batch: BatchedDict, options: Options) -> BatchedDict | None:
    """What collating the rows of `batch` gives, if the options only pad or keep its `Ragged` leaves. Otherwise None."""
    if any([node._ndim != 1 or node._names is not None for node in nodes_of(batch)]):
        return None
    rules, pads, masks = {}, {}, {}
    for path, leaf in leaves_of(batch):
        rule, mask = options.rule(path), mask_path(options.masks, path)
        if isinstance(leaf, Ragged) and leaf.ndim == 2 and rule.pad is not None and rule.ragged_dims == 1:
            rules[path], pads[path] = rule, rule.pad
            if mask is not None:
                masks[path] = mask
        elif mask is not None or not _stays(leaf, rule):
            return None
    options.check_used()
    return batch.padded(
        pads,
        masks=masks,
        side={path: rule.side for path, rule in rules.items()},
        length={path: rule.length for path, rule in rules.items()},
        multiple_of={path: rule.multiple_of for path, rule in rules.items()},
        max_elements=options.max_elements,
    )


def _stays(leaf: object, rule: Rule) -> bool:
    """Whether collating a leaf's rows gives that leaf again."""
    if isinstance(leaf, Ragged):
        return rule.ragged and leaf.ndim == 2 and leaf._names is None
    if rule.is_named:
        return False
    if isinstance(leaf, Tensor):
        is_grown = rule.pad is not None and not (rule.length is None and rule.multiple_of is None)
        return type(leaf) is Tensor and (leaf.ndim == 1 or not (rule.ragged or is_grown))
    return isinstance(leaf, list) and set(map(type, leaf)) == {str}
