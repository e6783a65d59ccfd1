"""Turn a sequence of samples into one container."""

from keyedbatch._collate.api import collate

__all__ = ["collate"]
