"""Comparisons of half types with Python numbers."""

import numpy as np

from tests.helpers import check, check_all


def test_a_python_float_is_compared_in_the_half_type(embedded):
    x = embedded.asarray(a := np.array([0, 0.1, 0.3, 65504, np.inf], np.float16), dtype="float16")
    for compare in (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal):
        check_all([(compare(x, 0.1), compare(a, 0.1)), (compare(0.3, x), compare(0.3, a))])
    check(x < 1e-10, [True, False, False, False, False])
    check(x > 70_000.0, [False, False, False, False, True])
    assert (embedded.asarray([0.1], dtype="bfloat16") == 0.1).all()
