"""Foreign objects as tensors, arrays, lists and dicts, by the protocols that they offer. Knows no container."""
