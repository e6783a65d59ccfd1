"""Uneven data: nested lists to tensors, padding and `Ragged`. Knows no container."""
