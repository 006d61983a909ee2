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

GAPPY = X.copy()
GAPPY[[2, 7], [1, 3]] = np.nan

# Each array's values and type. Every value is exact in that type, which a reader must be told.
TYPED = {
    "float16": (np.vstack([X, [65504, 2.0**-24, np.nan, -np.inf]]), "float16"),
    "bfloat16": (np.vstack([X, [2.0**127, 2.0**-100, np.nan, -np.inf]]), "bfloat16"),
    "times": (1_750_000_000_000_000_001 + 40 * np.arange(12).reshape(6, 2), "int64"),
    "large": (np.array([[2.0**53 + 2, 1.2345678901234567e19], [1e17 / 3, -1e300]]), "float64"),
    "counted": (np.arange(12).reshape(4, 3), "int64"),
    "empty_end": (np.vstack([X[:3], np.full(4, np.nan)]), "float64"),
}

KEYS = {
    "id": ["007", "=1+1", 'a "b", c', "wé", "-5", *"fghijk", None],
    "time": [1_750_000_000_000_000_001 + 40 * row for row in range(12)],
}
