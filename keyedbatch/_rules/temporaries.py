"""Tell when a key is set on a container that nothing refers to, as in `b[0]["x"] = v`, where it would be lost.

A method learns that from its object's reference count. What the count is for a temporary depends on the version of
Python, so it is measured here, on methods that are called in the same ways.
"""

import dis
import sys
from typing import Any

_counts: dict[str, int] = {}


class _Probe:
    def __setitem__(self, key: Any, value: Any) -> None:
        _counts["item"] = sys.getrefcount(self)

    def __setattr__(self, name: str, value: Any) -> None:
        _counts["attribute"] = sys.getrefcount(self)

    def method(self, value: Any = None, /, **more: Any) -> None:
        _counts["method"] = sys.getrefcount(self)


_Probe()[0] = 0
_Probe().name = 0
_Probe().method(0)
# Before Python 3.13, a debugger that steps through the lines above adds a reference. These bounds take it off again.
IN_ITEM = min(_counts["item"], 3)
IN_ATTRIBUTE = min(_counts["attribute"], 3)
IN_METHOD = min(_counts["method"], 3 if sys.version_info < (3, 11) else 2)


def is_lost(container: object, *, statement: str | None = None) -> bool:
    """Confirm a count that is no higher than a temporary's. The method that read it must be the caller.

    `statement` is the instruction for which that count was measured, if that was not a call.
    """
    frame = sys._getframe(1).f_back
    if frame is None or (statement is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] != statement):
        return False
    # From Python 3.14, loading a local variable does not add to the count.
    return not any([value is container for value in frame.f_locals.values()])


def lost_key(key: object, *, is_nested: bool) -> ValueError:
    """A nested container does not know the keys above it."""
    path = f"(..., {key!r})" if is_nested else repr(key)
    return ValueError(
        f"key {key!r} is being set on a temporary container, so it would be lost; to write some rows of a leaf, "
        f"assign to b[{path}][rows], or in a Buffer to buffer[rows] as {{{path}: values}}. To keep the new "
        "container, give it a name first"
    )
