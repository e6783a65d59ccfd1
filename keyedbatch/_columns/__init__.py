"""Columns: lists of objects that follow their rows. Knows no container."""
