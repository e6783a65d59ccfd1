"""Pure functions on keys, dims, indices and dtypes, and the wording of errors."""
