"""A launch whose fields differ from the kernel's `Params` must not compile. It needs no GPU."""

import struct

import numpy as np
import pytest

from mgdense.backends.cuda.jit.codegen import Kernel
from mgdense.backends.cuda.jit.compiler import compile_kernel
from mgdense.backends.cuda.jit.parameters import Layout
from mgdense.errors import DeviceError


def compile_scan(**fields):
    return compile_kernel(Kernel("scan"), "90", Layout(fields).assertions)


def test_the_declared_fields_compile():
    assert compile_scan(counts=None, length=3).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"length": 3, "counts": None}, "wrong offset for length"),
        ({"counts": 1024, "length": 3}, "wrong type for counts"),
        ({"counts": None, "length": 3.0}, "wrong type for length"),
        ({"counts": None, "length": np.int32(3)}, "wrong type for length"),
        ({"counts": None, "size": 3}, 'no member "size"'),
        ({"counts": None}, "sizeof"),
    ],
)
def test_other_fields_do_not_compile(fields, message):
    with pytest.raises(DeviceError, match=message):
        compile_scan(**fields)


def test_a_nested_struct_takes_whole_words():
    fields = {"scalar": {"value": np.float32(2)}, "empty": {}, "a": np.int32(3), "b": np.int32(4)}
    fields["last"] = 0.5
    assert Layout(fields).pack(fields) == struct.pack("<f4x8xiid", 2, 3, 4, 0.5)


def test_a_later_launch_is_packed_by_name_with_its_own_values():
    layout = Layout({"a": {"value": np.float32(1)}, "n": np.int64(1), "most": np.uint64(1)})
    later = {"most": np.uint64(2**64 - 1), "n": -5, "a": {"value": np.array([-2], np.float32)}}
    assert layout.pack(later) == struct.pack("<f4xqQ", -2, -5, 2**64 - 1)
