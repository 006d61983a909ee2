"""What `dask_internals.serializers` assumes. `ops/test_half.py` tries it on a GPU."""

import numpy as np
from distributed.protocol import serialize
from distributed.protocol.cuda import cuda_serialize
from distributed.protocol.serialize import dask_serialize

from mgdense.expr.dtypes import BFLOAT16, FLOAT16
from mgdense.runtime.dask_internals.serializers import name_bfloat16


class Described:
    """Has a serializer like that of CuPy's arrays."""

    def __init__(self, dtype):
        self.dtype = dtype


def test_a_registered_serializer_can_be_wrapped_to_change_its_header():
    for family in (cuda_serialize, dask_serialize):
        family.register(Described, lambda x: ({"typestr": x.dtype.str}, []))
    name_bfloat16(Described)
    for family in ("cuda", "dask"):
        for dtype in (FLOAT16, BFLOAT16):
            header, _ = serialize(Described(dtype), serializers=[family], on_error="raise")
            assert np.dtype(header["sub-header"]["typestr"]) == dtype
