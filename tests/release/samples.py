"""The data that the stored files hold and the stored models were fitted on."""

import numpy as np

NAMES = ("height", "wéight, kg", 'a "b"', "2020")
SUFFIXES = ("npy", "zarr", "parquet", "h5", "csv", "tsv", "txt")

_CELLS = np.arange(48.0).reshape(12, 4)
X = (_CELLS * _CELLS % 23) / 8 + _CELLS / 16
Y = X @ [1, -2, 0.5, 3] + np.arange(12) % 3 / 4
CLASSES = np.array(["ash", "birch", "cedar"])[np.arange(12) * 5 % 3]

_SPECIAL = X.copy()
_SPECIAL[1] = np.nan, np.inf, -np.inf, 1e-300

# Each array's values, names and layout.
ARRAYS = {
    "named": (_SPECIAL, NAMES, {"parts": (5, 0, 7)}),
    "plain": (X.astype(np.float32), None, {"partition": "cols", "order": "F", "parts": 2}),
    "vector": (np.arange(-3, 9) * 10**12, None, {"parts": 2}),
    "flags": (X > 2, NAMES, {"parts": 1}),
}
