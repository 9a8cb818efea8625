"""The pack's format: a zip of an index, the index's checksum, and bundles."""

import functools
import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from warptune_runtime.errors import PackError
from warptune_runtime.kernel import Kernel
from warptune_runtime.saving import write_atomically
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.pack import format_1
from warptune_schemas.bundle import MAX_BYTES, BundleError, is_inner_zip, pack_bundle, read_bundle
from warptune_schemas.workload import Workload, describe_error

FORMAT_VERSION = 2
INDEX, INDEX_CHECKSUM = "pack.json", "pack.sha256"

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class _Strict(BaseModel):
    """A field that was ignored could change what a kernel is used for."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Entry(_Strict):
    """A `Choice`. Its workload and device repeat the bundle's, for people who read the index."""

    workload: Workload
    device: str
    bundle: str
    """Its SHA-256, which is also its name in the zip."""
    spans: tuple[tuple[int, int], ...]
    limit: int
    allow_tf32: bool | None = None
    reason: str = ""
    speedup: float | None = None


class Index(_Strict):
    format_version: int
    kernels: tuple[Entry, ...]
    aliases: dict[str, str] = {}


@dataclass(frozen=True)
class Pack:
    choices: Sequence[Choice]
    """From the oldest to the newest."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The encoded key for each name by which a program that was exported with format 1 calls a kernel."""


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_pack(pack: Pack, path: Path) -> Path:
    """Equal packs give equal bytes."""
    entries, bundles = [], {}
    for choice in pack.choices:
        kernel, content = choice.kernel, pack_bundle(choice.kernel.manifest, choice.kernel.bundle.files)
        bundles[digest := sha256(content)] = content
        given = {name: value for name, value in vars(choice).items() if name != "kernel"}
        entries.append(
            Entry(workload=kernel.workload, device=kernel.record.hardware.key, bundle=digest, **given)
        )
    index = Index(format_version=FORMAT_VERSION, kernels=tuple(entries), aliases=dict(pack.aliases))
    text = index.model_dump_json(indent=1).encode()
    members = {INDEX: text, INDEX_CHECKSUM: sha256(text).encode()}
    members |= {f"{digest}.zip": bundles[digest] for digest in sorted(bundles)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED if name == INDEX else zipfile.ZIP_STORED)
    return write_atomically(path, buffer.getvalue())


def read_pack(path: str | os.PathLike[str]) -> Pack:
    """Every checksum is verified, those of other devices' kernels too. No library is loaded."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise PackError(f"{path}: {error.strerror or error}") from None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _read(archive)
    except ValidationError as error:
        cause = ": ".join(describe_error(error.errors()[0]))
        raise PackError(f"{path}: {INDEX}: {cause}; the pack may need a later runtime") from None
    except (PackError, BundleError) as error:
        raise PackError(f"{path}: {error}") from None
    except _ZIP_ERRORS as error:
        raise PackError(f"{path}: not a pack, or a damaged one: {error}") from None


def _read(archive: zipfile.ZipFile) -> Pack:
    if INDEX not in archive.namelist() and is_inner_zip(archive):
        raise PackError("the pack is damaged: it was cut short")
    if INDEX not in archive.namelist() and "manifest.json" in archive.namelist():
        raise PackError("this is one kernel's bundle, not a pack; warptune_runtime.load opens it")
    text = _member(archive, INDEX)
    fields = json.loads(text)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise PackError(
            f"the pack has format version {version!r:.20} and this runtime reads up to {FORMAT_VERSION}; "
            "a later format needs a later runtime"
        )
    _verify(INDEX, text, _member(archive, INDEX_CHECKSUM).decode())

    @functools.cache
    def kernel_of(digest: str) -> Kernel:
        _verify(f"{digest}.zip", content := _member(archive, f"{digest}.zip"), digest)
        return Kernel(read_bundle(content))

    if version == 1:
        return Pack(*format_1.read_index(fields, kernel_of))
    index = Index.model_validate(fields)
    choices = [
        Choice(kernel_of(each.bundle), **each.model_dump(exclude={"workload", "device", "bundle"}))
        for each in index.kernels
    ]
    return Pack(choices, index.aliases)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise PackError(f"not a pack, or a damaged one: it lacks {name}")
    if archive.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise PackError(f"the pack is damaged: {name} must be stored or deflated")
    with archive.open(name) as stream:
        # What is longer then fails its checksum.
        return stream.read(MAX_BYTES)


def _verify(name: str, content: bytes, digest: str) -> None:
    if sha256(content) != digest:
        raise PackError(f"the pack is damaged: {name} does not match its checksum")
