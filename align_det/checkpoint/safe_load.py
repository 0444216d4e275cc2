"""Load weight files without running code from them."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from align_det.errors import UserError, get_first_sentence

_ARRAY_GLOBALS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}
_MAX_STUB_TYPES = 32
_UNSUPPORTED_TYPE_PATTERN = re.compile(
    r"(?:Unsupported global: |unsupported )GLOBAL (\S+)|Can only (?:append|extend|build|SETITEM)"
)


class CorruptFileError(UserError):
    def __init__(self, file: Path, cause: str) -> None:
        super().__init__(f"{file}: cannot be read as a checkpoint ({cause}). Download or copy it again.")
        self.file, self.cause = file, cause


def load_weights_file(file: Path, *, trust: bool = False) -> Any:
    """Load a .safetensors, .pkl or PyTorch file. Only `trust` allows arbitrary objects, which can run code."""
    try:
        suffix = _detect_file_format(file)
        if suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        if suffix == ".pkl":
            with file.open("rb") as stream:
                unpickler = pickle.Unpickler if trust else _ArrayUnpickler
                return unpickler(stream, encoding="latin1").load()  # published files come from Python 2
        return torch.load(file, map_location="cpu", weights_only=False) if trust else _load_with_stubs(file)
    except _UnsafeTypeError as error:
        raise UserError(
            f"{file}: contains {error}, and unpickling it could run code. "
            "If you trust the file's author, pass train.trust_checkpoint=True to train, or --trust otherwise."
        ) from None
    except Exception as error:  # a corrupt pickle can raise any exception
        raise CorruptFileError(file, get_first_sentence(error) or type(error).__name__) from None


def verify_checksums(file: Path) -> None:
    """Verify the CRC of each tensor, which `torch.save` writes and `torch.load` ignores."""
    try:
        with zipfile.ZipFile(file) as archive:
            is_intact = archive.testzip() is None
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile):
        is_intact = False
    if not is_intact:
        raise CorruptFileError(file, "its checksums do not match")


def _detect_file_format(file: Path) -> str:
    """Return the suffix of `file` if it is a known one, and otherwise the suffix that its magic bytes imply."""
    if file.suffix in (".pkl", ".pt", ".pth", ".safetensors"):
        return file.suffix
    with file.open("rb") as stream:
        header = stream.read(32)
    if header.startswith(b"PK") or torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in header:
        return ".pth"
    return ".safetensors" if header[4:9] == b"\0\0\0\0{" else ".pkl"  # a 64-bit length, followed by JSON


class _UnsafeTypeError(Exception):
    pass


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_GLOBALS:
            raise _UnsafeTypeError(f"a {module}.{name}")
        return super().find_class(module, name)


class _StubObject:
    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _StubDict:
    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()  # PyTorch's unpickler puts items only into real dictionaries


def _load_with_stubs(file: Path) -> Any:
    """Load with `weights_only=True`, replacing each unsupported type, such as a logger's history, with an inert stub.

    `torch.load` reports one such type per attempt. PyTorch can list them all only for the zip format, which many
    published checkpoints predate.
    """
    stubs: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stubs), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            match = _UNSUPPORTED_TYPE_PATTERN.search(str(error))
            if not match:
                raise
            name = match[1]
            if not name:
                raise _UnsafeTypeError("a custom container type") from None
            name = name if "." in name else f"builtins.{name}"
            if name in [stub_name for _, stub_name in stubs] or len(stubs) == _MAX_STUB_TYPES:
                raise _UnsafeTypeError(f"a {name}") from None
            stubs.append((_StubDict if name.lower().endswith(("dict", "cfgnode")) else _StubObject, name))
