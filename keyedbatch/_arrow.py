"""`from_arrow`: a table as a container."""

from typing import Any

from keyedbatch._batched_dict import BatchedDict
from keyedbatch._reading.arrow import chunks_of, offers_arrow, pyarrow, read_chunks
from keyedbatch._reading.records import named_index


def from_arrow(table: Any, *, share: bool = False) -> BatchedDict:
    """A container with the rows of a table. This needs pyarrow.

    Numbers become tensors of their own dtype, lists of numbers `Ragged` leaves, fixed-size lists features, and structs
    nested containers. The rest, including whatever holds a null, becomes columns.

    Args:
        table: Anything with Arrow's stream protocol, as in pyarrow, pandas, Polars and DuckDB, or a `datasets.Dataset`.
        share: Put tensors on the table's own memory, where that is writable and in one chunk. A write to them then
            changes the table. By default numbers are copied, once. Read-only memory always is.
    """
    if not offers_arrow(table):
        raise ValueError(
            f"expected a table with Arrow's stream protocol or a datasets.Dataset, found a {type(table).__name__}; "
            "read a file first, as pyarrow.parquet.read_table does, pick one split, collect a lazy table, or pass a "
            "dict of columns to BatchedDict"
        )
    chunks = chunks_of(table)
    fields = read_chunks(chunks, share=share) if pyarrow().types.is_struct(chunks[0].type) else None
    if not isinstance(fields, dict):
        raise ValueError("expected a table, found a single column or rows that are null; use BatchedDict(key=column)")
    if hasattr(table, "keys"):  # pandas adds an index without a name as a column, but only once it is shuffled.
        fields = {key: value for key, value in fields.items() if not key.startswith("__index_level_")}
        # It keeps a RangeIndex in the metadata alone.
        fields |= {key: level for key, level in named_index(table).items() if key not in fields}
    return BatchedDict(fields, batch_size=[sum(map(len, chunks))])
