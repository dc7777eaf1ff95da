"""Reads the command line's operands, and writes its result."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from accel_emu.errors import ArgumentError
from accel_emu.layout.dtypes import Array
from accel_emu.machine.checkpoints import read_safetensors, unknown_name
from accel_emu.workloads import Checkpoint

FORMS = "FILE.npy, FILE.npz:NAME, FILE.safetensors:NAME or hf://OWNER/MODEL:NAME"
_SAVE_AS = "save them as float32, or as safetensors"
# zipfile raises RuntimeError for encryption and for an unknown compression.
_DAMAGE = OSError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error


def read_operand(operand: str) -> Array:
    if operand.startswith("hf://"):
        model, _, name = operand.removeprefix("hf://").partition(":")
        return read_safetensors(Checkpoint(model).holding(name), name, model)
    parts = re.fullmatch(r"(.+?\.(npy$|npz|safetensors))(?::(.*))?", operand, re.I | re.S)
    if not parts:
        raise ArgumentError(f"{operand} is not one of {FORMS}")
    path, kind, name = parts[1], parts[2].lower(), parts[3] or ""
    if kind == "safetensors":
        return read_safetensors(path, name)
    try:
        array = np.lib.format.open_memmap(path, "r") if kind == "npy" else _from_archive(path, name)
    except ArgumentError:
        raise
    except _DAMAGE as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        hint = "" if isinstance(error, OSError) else "; it is truncated, pickled or another format"
        if "f1'" in str(error):
            hint = f"; {_SAVE_AS}"
        raise ArgumentError(f"cannot read {path} ({cause}){hint}") from None
    if array.dtype.kind == "V" and array.dtype.names is None:
        raise ArgumentError(
            f"{operand} holds raw {array.dtype.itemsize}-byte values, as NumPy saves bf16 and f8; "
            f"{_SAVE_AS}"
        )
    return array


def _from_archive(path: str, name: str) -> Array:
    with zipfile.ZipFile(path) as archive:
        names = [member.removesuffix(".npy") for member in archive.namelist()]
        if name not in names:
            raise unknown_name(name, names, path)
        with archive.open(archive.namelist()[names.index(name)]) as member:
            return np.lib.format.read_array(member, allow_pickle=False)


def _unnamed(folder: Path) -> int | None:
    """A file that vanishes with a killed process, where the file system has those."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        return None


@contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """A name beside the file that a path means, and that file."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".accel-emu.{os.getpid()}.part"
    if os.path.lexists(target) and not os.path.isfile(target):
        raise ArgumentError(f"cannot write {path}: it is not a regular file")
    try:
        yield draft, target
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


def check_writable(path: Path) -> None:
    with _draft(path) as (draft, _):
        draft.touch()


def save(path: Path, array: Array) -> None:
    """The file is replaced only once the new one is whole."""
    with _draft(path) as (draft, target):
        with open((unnamed := _unnamed(draft.parent)) or draft, "wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())
            if unnamed:  # with a descriptor, Python follows the link
                os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)
        draft.replace(target)
