"""`Buffer`: a store of rows that owns its memory. docs/buffer-format.md describes how they are laid out."""
