"""A rewrite as bytes. They are stored before it starts, so that whoever comes next can finish it after a kill."""

import json
import zlib

import numpy as np
import torch

from keyedbatch._buffer.arrays import Numbers
from keyedbatch._buffer.store import Patch

JOURNAL = "journal"


def encode(serials: Numbers, patches: list[Patch]) -> bytes:
    fields = [[patch.table, patch.offset, patch.parts.shape[1]] for patch in patches]
    header = json.dumps({"rows": len(serials), "fields": fields}).encode()
    return b"".join([header, b"\n", serials.tobytes(), *[patch.parts.numpy().tobytes() for patch in patches]])


def seal(data: bytes) -> int:
    """What the state holds while this journal is being applied. It is never 0."""
    return 1 + zlib.crc32(data)


def decode(data: bytes) -> tuple[Numbers, list[Patch]]:
    line, _, rest = data.partition(b"\n")
    header, body = json.loads(line), bytearray(rest)
    serials = np.frombuffer(body, np.int64, header["rows"])
    patches, start = [], serials.nbytes
    for table, offset, width in header["fields"]:
        parts = np.frombuffer(body, np.uint8, len(serials) * width, start)
        patches.append(Patch(table, offset, torch.from_numpy(parts).view(-1, width)))
        start += parts.nbytes
    return serials, patches
