"""Entries in the registries of torch and Python: pytrees and pickling."""
