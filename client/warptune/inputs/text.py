"""A file's text, whichever of the usual encodings it was saved in."""

import codecs
import json
import re

KINDS = (
    "warptune reads JSON, JSON Lines, a CSV or other table with a header row such as op,m,n,k,dtype, "
    "an ONNX model named *.onnx, a transformers config.json, a cuBLASLt log and TunableOp's files"
)


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Excel on Windows saves a CSV file in this encoding.
codecs.register_error("warptune.windows-1252", _as_windows_1252)


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, taking invalid bytes as Windows-1252. Lines end in a line feed."""
    text = data.decode(json.detect_encoding(data), errors="warptune.windows-1252")
    return re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")
