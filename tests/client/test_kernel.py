import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import warptune


@pytest.fixture(scope="module")
def kernel(kernel_for):
    return kernel_for(m=5, n=6, k=7, dtype="int8")


@pytest.fixture(scope="module")
def dynamic(kernel_for):
    return kernel_for(m={"min": 2, "max": 8}, n=6, k=7, dtype="bfloat16", epilogue=["bias"])


def values(*shape, dtype=np.int8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def product(a, b):
    return a.astype(np.int32) @ b.astype(np.int32).T


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def test_the_output_is_allocated_or_filled(kernel):
    a, b = values(5, 7), values(6, 7)
    assert kernel(a, b).dtype == np.int32
    assert np.array_equal(kernel(a, b), product(a, b))
    out = unaligned(np.zeros((5, 6), np.int32))
    assert kernel(a, b, out=out, workspace=np.empty(kernel.workspace_bytes + 3, np.uint8)) is out
    assert np.array_equal(out, product(a, b))


@pytest.mark.parametrize("form", [np.asarray, unaligned, read_only, lambda x: read_only(x)[...]])
@pytest.mark.parametrize("m", [2, 5, 8])
def test_any_dense_array_works_at_any_m_in_the_range(dynamic, form, m):
    a, b, bias = (values(*shape, dtype=ml_dtypes.bfloat16) for shape in ((m, 7), (6, 7), (6,)))
    out = dynamic(form(a), form(b), form(bias))
    assert out.dtype == ml_dtypes.bfloat16
    assert np.array_equal(out.astype(np.int32), product(a, b) + bias.astype(np.int32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": values(5, 8)}, r"a must have shape \[5, 7\], not \[5, 8\]"),
        ({"b": values(6, 7, dtype=np.uint8)}, "b must have dtype int8, not uint8"),
        ({"b": values(7, 6).T}, "b must be contiguous"),
        ({"b": read_only(values(7, 6)).T}, "b must be contiguous"),
        ({"a": [[1] * 7] * 5}, "a must be a tensor that supports DLPack, not list"),
        ({"b": None}, "b must be a tensor"),
        ({"out": np.zeros((5, 6), np.int64)}, "out must have dtype int32, not int64"),
        ({"out": np.zeros((5, 6), ">i4")}, "out must have dtype int32, not >i4"),
        ({"out": np.zeros((6, 5), np.int32)}, r"out must have shape \[5, 6\]"),
        ({"out": read_only(np.zeros((5, 6), np.int32))}, "out is read-only"),
        ({"workspace": np.zeros(1, np.uint8)}, r"workspace must be uint8 with at least \d+ elements"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(kernel, change, message):
    given = {"a": values(5, 7), "b": values(6, 7), "out": np.zeros((5, 6), np.int32)} | change
    with pytest.raises(warptune.ArgumentError, match=message):
        kernel(given.pop("a"), given.pop("b"), **given)
    assert not given["out"].any()


def test_other_wrong_calls_are_explained(kernel, dynamic):
    a, b, bias = (values(*shape, dtype=ml_dtypes.bfloat16) for shape in ((9, 7), (6, 7), (6,)))
    with pytest.raises(warptune.ArgumentError, match=r"a has shape \[9, 7\], and m must be from 2 to 8"):
        dynamic(a, b, bias)
    with pytest.raises(warptune.ArgumentError, match=r"out must have shape \[3, 6\], not \[4, 6\]"):
        dynamic(a[:3], b, bias, out=np.empty((4, 6), a.dtype))
    with pytest.raises(warptune.ArgumentError, match="bias must have dtype bfloat16, not uint16"):
        dynamic(a[:3], b, bias.view(np.uint16))
    with pytest.raises(warptune.ArgumentError, match="out must not overlap a"):
        dynamic(a[:3], b, bias, out=a.reshape(-1)[:18].reshape(3, 6))
    with pytest.raises(
        warptune.ArgumentError, match=r"takes 2 inputs \(a, b\), not 3; pass the output as out="
    ):
        kernel(a, b, bias)


def test_a_path_that_is_written_again_loads_the_new_kernel(kernel, kernel_for, tmp_path):
    path = tmp_path / "kernel.zip"
    first = warptune.load(kernel.save(path))
    second = warptune.load(kernel_for(m=5, n=6, k=7, dtype="uint8").save(path))
    a, b = values(5, 7), values(6, 7)
    assert np.array_equal(first(a, b), product(a, b))
    a, b = a.view(np.uint8), b.view(np.uint8)
    assert np.array_equal(pickle.loads(pickle.dumps(second))(a, b), product(a, b))


def test_threads_share_a_kernel(kernel_for):
    kernel = kernel_for(m=64, n=64, k=256, dtype="int8")

    def is_always_right(seed):
        a, b = values(64, 256, seed=seed), values(64, 256, seed=seed + 10)
        expected = product(a, b)
        return all(np.array_equal(kernel(a, b), expected) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_always_right, range(4)))


def test_neither_help_nor_a_call_imports_the_tuning_stack(kernel, tmp_path):
    script = """if True:
        import contextlib, sys, numpy, warptune, warptune.cli
        heavy = {"tvm", "tvm_ffi", "xgboost", "sqlalchemy", "fastapi", "distributed", "torch", "onnx"}
        with contextlib.suppress(SystemExit):
            warptune.cli.run(["--help"])
        [getattr(warptune, name) for name in warptune.__all__]
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
        sys.modules["torch"] = None
        print(warptune.load(sys.argv[1])(numpy.ones((5, 7), "int8"), numpy.ones((6, 7), "int8")).sum())
        assert heavy & sys.modules.keys() == {"tvm_ffi", "torch"}, heavy & sys.modules.keys()
    """
    result = subprocess.run(
        [sys.executable, "-c", script, kernel.save(tmp_path / "k.zip")], capture_output=True
    )
    assert result.stdout.endswith(b"210\n") and not result.returncode, result.stderr.decode()
