"""A checksum of a contiguous block's bytes. Each back end has its own."""

from __future__ import annotations

import zlib
from typing import Any, cast

import numpy as np

from mgdense.backends.base import Backend, Block


def checksum(backend: Backend, block: Block) -> int:
    if backend.device == "cuda":
        from mgdense.backends.cuda.elementwise import checksums

        return checksums.checksum(cast(Any, backend), block)
    return zlib.crc32(block.ravel("K").view(np.uint8))
