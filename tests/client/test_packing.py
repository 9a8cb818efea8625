import numpy as np
import pytest

import warptune

RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int1": (0, 1)}


def test_the_lowest_bits_come_first_and_spare_bits_are_zero():
    assert warptune.pack(np.array([1, -1, 2, 3, 4, 5, 6, 7, -8]), "int4").tolist() == [0x765432F1, 8]
    assert warptune.pack(np.array([[1, 0, 1] + [0] * 28 + [1, 1]], bool), "int1").tolist() == [[5 - 2**31, 1]]


@pytest.mark.parametrize("dtype", RANGES)
@pytest.mark.parametrize("k", [1, 7, 8, 31, 32, 33, 100])
def test_unpack_undoes_pack(dtype, k):
    values = np.random.default_rng(k).integers(*RANGES[dtype], (k, 3, 2), endpoint=True).T
    words = warptune.pack(values, dtype)
    assert (words.dtype, words.shape) == (np.int32, (2, 3, -(-k // (32 if dtype == "int1" else 8))))
    assert np.array_equal(warptune.unpack(words, dtype, k), values)
    assert not warptune.unpack(words, dtype)[..., k:].any()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int4", 8), ("int4", -9), ("uint4", -1), ("uint4", 256), ("int1", 2), ("int4", 0.5), ("int4", np.nan)],
)
def test_a_value_out_of_range_is_refused_with_its_place(dtype, value):
    with pytest.raises(ValueError, match=rf"values\[0, 1\] is {value}, out of range"):
        warptune.pack(np.array([[0, value]]), dtype)


def test_other_misuse_is_refused():
    with pytest.raises(ValueError, match="int4, uint4 or int1"):
        warptune.pack(np.zeros(8), "int8")
    with pytest.raises(ValueError, match="words must be int32"):
        warptune.unpack(np.zeros(8, np.int64), "int4")
    with pytest.raises(ValueError, match="k = 9 does not fit"):
        warptune.unpack(np.zeros(1, np.int32), "int4", 9)
