"""Tensors to and from raw memory. Knows no container."""
