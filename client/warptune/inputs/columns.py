"""Maps a table's headings, ours and other tuners', to the fields that they name."""

import difflib
import re
from collections.abc import Collection, Sequence

from warptune_schemas.experts import Moe
from warptune_schemas.workload import Attention, Conv2d, Conv3d, Matmul, MatmulChain

FIELDS = {name for kind in (Matmul, Conv2d, Conv3d, MatmulChain, Moe) for name in kind.model_fields}
_OF_ATTENTION = Attention.model_fields.keys() - FIELDS
FIELDS |= _OF_ATTENTION
ABOUT = {"name", "group", "count"}
IGNORED = "notes"

_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}


def _by_heading(headings: dict[str, str]) -> dict[str, str]:
    return {heading: column for column, some in headings.items() for heading in some.split()}


_OWN = {name.replace("_", ""): name for name in FIELDS | ABOUT}
_USUAL = _by_heading({
    "batch": "b bs batchsize batchcount", "count": "calls callcount", "alpha": "alpha", "beta": "beta",
    "dtype": "indtype inputdtype inputtype datatype atype adtype dtypea",
    "b_dtype": "btype bdtype dtypeb", "weight_dtype": "wdtype weighttype",
    "out_dtype": "outputdtype outtype outputtype dtypeout", "transa": "transa", "transb": "transb",
    "bias": "bias hasbias usebias biasvector", "activation": "activationtype",
    "height": "h", "width": "w", "in_channels": "cin", "out_channels": "cout",
    "kernel": "kernelsize", "kernel_h": "kernelh kh", "kernel_w": "kernelw kw",
    "stride_h": "strideh", "stride_w": "stridew", "dilation_h": "dilationh", "dilation_w": "dilationw",
    "kernel_d": "kerneld kd", "stride_d": "strided", "dilation_d": "dilationd", "padding_d": "padd paddingd",
    "padding": "pad", "padding_h": "padh paddingh", "padding_w": "padw paddingw",
    "experts": "numexperts numlocalexperts", "top_k": "numexpertspertok", "hidden": "hiddensize",
    "intermediate": "intermediatesize moeintermediatesize",
    "heads": "numheads nheads numattentionheads", "kv_heads": "numkvheads numkeyvalueheads",
    "queries": "seqlenq qlen", "keys": "seqlenk kvlen", "head_dim": "headsize", "causal": "iscausal",
})  # fmt: skip
_SECOND_CHOICES = _by_heading({
    "m": "tokens numtokens rows", "n": "outfeatures", "k": "infeatures", "name": "names",
    "dtype": "precision type qdtypew", "out_dtype": "ctype cdtype dtypec",
})  # fmt: skip
"""These may mean something else, so each counts only if no other column has its field."""
_OF_CUDNN = {"n": "batch", "c": "in_channels", "k": "out_channels", "r": "kernel_h", "s": "kernel_w"}
_OF_CUTLASS = {"a": "matrix_a", "b": "matrix_b", "d": "matrix_d"}
_OF_MOE = {"experts", "top_k", "hidden", "intermediate"}


def keys_of(headings: Sequence[str]) -> list[str]:
    """Strip case, spacing, a data frame's placeholders and hipblaslt-bench's leading number."""
    return [re.sub(r"^unnamed: .*|^\[\d+\]:|[\W_]", "", heading.strip().lower()) for heading in headings]


def fields_named(headings: Sequence[str]) -> int:
    known = _SECOND_CHOICES | _USUAL | _OWN
    return len({known.get(key) for key in keys_of(headings)} & FIELDS)


def misspelt(name: str, known: Collection[str]) -> str | None:
    """The known name that this one is probably meant as. Ignoring it would change the workload."""
    # With a word more, as in kernelId or GROUP_M, it is the name of something else.
    words = re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:40]).lower())
    alike = [each for each in known if words and each[0] == words[0][0] and each.count("_") >= len(words) - 1]
    return next(iter(difflib.get_close_matches("_".join(words), alike, n=1, cutoff=0.8)), None)


def columns_of(headings: Sequence[str], notices: list[str]) -> list[str | None]:
    """What each column holds. None where the heading is empty."""
    keys = keys_of(headings)
    known = _meanings(set(keys))
    absent = (FIELDS | ABOUT) - {known.get(key) for key in keys} - (_OF_MOE if "n" in keys else set())
    absent -= {column for column in _OF_ATTENTION if column not in known.values()}
    absent -= {"depth", "size"}  # Many other words are like them.
    columns: list[str | None] = []
    ignored = []
    for key, heading in zip(keys, headings, strict=True):
        column = known.get(key)
        if column is None and _SECOND_CHOICES.get(key) in absent:
            column = _SECOND_CHOICES[key]
            absent.remove(column)
        if column is None and (meant := misspelt(heading, absent)):
            raise ValueError(f"unknown column {heading!r:.40}; call it {meant}, or notes to ignore it")
        if column and column in columns:
            raise ValueError(f"column {column} is given twice")
        if key and not column and key not in _REMARKS:
            ignored.append(heading[:40])
        columns.append((column or IGNORED) if key else None)
    if ignored:
        notices.append(f"these columns are ignored: {', '.join(ignored)}")
    return columns


def _meanings(keys: set[str]) -> dict[str, str]:
    """Some headings change their meaning with their neighbours. An empty meaning is none."""
    known = _USUAL | _OWN
    if {"atype", "dtype"} <= keys:  # BLAS libraries call the matrices A to D.
        known["dtype"] = "out_dtype"
    if "a" in keys:
        known |= _OF_CUTLASS if _OF_CUTLASS.keys() <= keys and "dtype" not in keys else {"b": ""}
    if not {"height", "h"} & keys:
        known |= {"kernel": "", "depth": ""}  # The one that won, and its pipeline's.
    if "op" not in keys or not {"height", "keys"} & keys:
        known["size"] = ""  # Only a table in this project's own terms means a range's.
    if {"c", "h", "w", "k"} <= keys and "m" not in keys:
        return known | _OF_CUDNN | ({"d": "depth", "t": "kernel_d"} if "t" in keys else {})
    if "weight_dtype" not in map(known.get, keys):
        known["groupsize"] = ""  # Of a tile order, as in Triton.
    if not {known.get(key) for key in keys} >= _OF_MOE:
        # Beside a matmul's own sizes, these describe the model that it is from.
        known |= {key: "" for key, column in known.items() if column in _OF_MOE and "n" in keys}
    if "keys" not in map(known.get, keys):
        # These too describe a model, unless the table has attention's own sizes.
        known |= {key: "" for key, column in known.items() if column in _OF_ATTENTION and "n" in keys}
    return known
