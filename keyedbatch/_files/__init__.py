"""Containers in safetensors files."""
