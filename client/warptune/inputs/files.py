"""Opens a file, a folder or a model's name, and hands it to the reader of its kind."""

import io
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

from warptune.errors import InputFileError
from warptune.inputs import cublaslt, tunableop
from warptune.inputs.items import flatten, json_values, listing_of
from warptune.inputs.listing import Listing, Remarks
from warptune.inputs.serving import ALONE, Serving
from warptune.inputs.tables import read_table
from warptune.inputs.text import KINDS, decode

MAX_BYTES = 2**27
"""Of a file that is read whole. A log is read line by line, and may be of any size."""

_LINE_BYTES = 2**16
_COMMENT_LINE = re.compile(r"^[ \t]*(#|//|```).*$", re.MULTILINE)
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".md", ".onnx"}


def read_workloads(
    path: Path,
    *,
    dtype: str | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, float | Sequence[float]] | None = None,
    serving: Serving = ALONE,
) -> Listing:
    """Read a file, standard input for `-`, or a transformers model by its folder or its name.

    `dtype` replaces a model's own and fills in where a list gives none. `dims` sizes an ONNX model's
    axes and `values` fills its inputs. `serving` shards and joins a transformers model's layers.
    """
    try:
        if path.suffix.lower() == ".onnx" and not path.is_dir():
            from warptune.inputs.onnx import onnx_workloads

            serving.refuse_other_input()
            return onnx_workloads(path, dtype=dtype, dims=dims, values=values)
        if values:
            raise InputFileError("is no ONNX model, so it has no inputs to fill")
        file = path if str(path) == "-" else config_path(path)
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else file.open("rb") as stream:
            listing = _read(stream, file, dtype, serving)
        if not listing and not listing.skipped:
            raise InputFileError("holds no workload")
    except OSError as error:
        raise InputFileError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputFileError(f"{path}: does not fit in memory") from None
    except InputFileError as error:
        raise InputFileError(f"{path}: {error}") from None
    return listing


def config_path(path: Path) -> Path:
    """The config of a model's folder or name. Any other file is itself."""
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise InputFileError(f"is a folder with no config.json; {KINDS}")
        return path / "config.json"
    is_name = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix.lower() not in _FILE_SUFFIXES
    if is_name and not path.exists():
        from warptune.inputs.transformers import download_config

        return download_config(path.as_posix())
    return path


def is_model(path: Path) -> bool:
    """Whether it is a transformers model's folder, name or config."""
    try:
        with config_path(path).open("rb") as stream:
            return _config(decode(stream.read(MAX_BYTES))) is not None
    except InputFileError as error:
        raise InputFileError(f"{path}: {error}") from None
    except OSError:
        return False


def _read(stream: IO[bytes], path: Path, dtype: str | None, serving: Serving) -> Listing:
    data = stream.read(MAX_BYTES) + stream.readline(_LINE_BYTES)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputFileError(f"is an archive, or a spreadsheet (save it as CSV); {KINDS}")
    if len(data) > MAX_BYTES:
        if b"[cublasLt]" not in data:
            raise InputFileError(
                f"is over {MAX_BYTES >> 20} MiB, which only a log or a model may be; {KINDS}"
            )
        serving.refuse_other_input()
        lines = itertools.chain(io.BytesIO(data), iter(partial(stream.readline, _LINE_BYTES), b""))
        return cublaslt.read_log((line.decode(errors="replace") for line in lines), dtype)
    text = decode(data)
    if config := _config(text):
        from warptune.inputs.transformers import config_workloads, with_settings_beside

        return config_workloads(with_settings_beside(config, path), dtype, serving)
    serving.refuse_other_input()
    return _listed(text, dtype)


def _config(text: str) -> dict[str, Any] | None:
    if not re.search(r'"(model_type|architectures)"\s*:', text) or not (bare := _json(text)):
        return None
    _, value = next(json_values(bare))
    is_config = isinstance(value, dict) and {"model_type", "architectures"} & value.keys()
    return value if is_config and "workload" not in value else None


def _json(text: str) -> str | None:
    """The text without its comments, if it starts as JSON does."""
    bare = _COMMENT_LINE.sub("", text)
    return bare if re.match(r"\s*(\{|\[\s*([\[\]{\"]|\d+\s*(,|\]\s*$)|$))", bare) else None


def _listed(text: str, dtype: str | None) -> Listing:
    remarks = Remarks()
    if cublaslt.MARK.search(text):
        return cublaslt.read_log(text.split("\n"), dtype)
    if "\0" in text:
        raise InputFileError(f"is not text; {KINDS}")
    if tunableop.MARK.search(text):
        return tunableop.read_tunableop(text.split("\n"), dtype)
    if bare := _json(text):
        try:
            values = list(json_values(bare))
            places = (flatten(f"line {line}" if len(values) > 1 else "", value) for line, value in values)
            return listing_of(itertools.chain.from_iterable(places), dtype, remarks)
        except InputFileError as error:
            if re.search(r'"\s*(op|workload)\s*"', bare, re.IGNORECASE):
                raise
            raise InputFileError(f"{error}; {KINDS}") from None
    if not _COMMENT_LINE.sub("", text).strip():
        return Listing(())
    return listing_of(((f"line {line}", row, "") for line, row in read_table(text, remarks)), dtype, remarks)
