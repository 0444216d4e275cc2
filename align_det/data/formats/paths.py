"""File lookup and reading for datasets, whose paths may come from another machine or a case-insensitive system.

A path that exists as written takes precedence over any fallback. `read_bytes`, `read_text` and `read_json` raise
ValueError with the cause, to which the caller adds the file name.
"""

import json
import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from align_det.data.checks.problems import DataError, Problem
from align_det.utils.file_io import exists, is_file

MAX_LABEL_FILE_BYTES = 16 * 2**20  # for one image's labels, or an image list
MAX_SPLIT_FILE_BYTES = 2**32  # for a whole split's labels
FALLBACK_PATH_REPAIR = "Nonexistent paths, resolved to files in the dataset"
_MAX_DEPTH = 64  # path components


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def normalize_separators(raw_path: str) -> str:
    return raw_path.strip().replace("\\", "/")


def normalize_path(path: Path) -> Path:
    """Collapse ".." components, unless a symlink makes the result a different file."""
    if ".." not in path.parts:
        return path
    collapsed = Path(os.path.normpath(path))
    return collapsed if exists(path) and exists(collapsed) and collapsed.samefile(path) else path


def iter_subpaths(path: str) -> Iterator[str]:
    """Yield `path` without its first component, then without its first two, and so on."""
    parts = path.split("/")[-_MAX_DEPTH:]
    return ("/".join(parts[start:]) for start in range(1, len(parts)) if parts[start] not in ("", ".", ".."))


def join_path(directory: Path, path: str) -> str:
    """Join as strings, since constructing a million Path objects takes seconds."""
    return path if path.startswith("/") else f"{directory}/{path}"


def list_directory(directory: Path, *suffixes: str) -> list[Path]:
    """List the non-hidden entries in sorted order. `suffixes` filters the names before any Path is constructed."""
    try:
        names = os.listdir(directory)  # noqa: PTH208
    except (OSError, ValueError):
        return []
    return [directory / x for x in sorted(names) if x[0] != "." and (not suffixes or x.lower().endswith(suffixes))]


def list_subdirectories(directory: Path) -> list[Path]:
    try:
        with os.scandir(directory) as entries:
            return sorted(directory / entry.name for entry in entries if entry.name[0] != "." and entry.is_dir())
    except OSError:
        return []


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the first of `names` that exists in `directory`, ignoring letter case."""
    matches = (x for name in names for x in list_directory(directory, name.lower()) if len(x.name) == len(name))
    return next(matches, None)


def get_dataset_root(file: Path) -> Path:
    """Return the directory under which the images of an annotation file are expected."""
    return file.parent.parent if file.parent.name.lower() == "annotations" else file.parent


def index_by_stem(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Map stems and normalized stems to the files with `suffixes`. Exact stems take precedence."""
    files = {file.stem: file for file in list_directory(directory, *suffixes)}
    return {normalize_name(stem): file for stem, file in files.items()} | files


def find_by_stem(files: dict[str, Path], stem: str) -> Path | None:
    return files.get(stem) or files.get(normalize_name(stem))


def read_header(file: Path, num_bytes: int = 4096) -> bytes:
    """Read the start of a file for format detection. Return b"" for an unreadable file or a pipe."""
    if not (is_file(file) and os.access(file, os.R_OK)):
        return b""
    with file.open("rb") as stream:
        return stream.read(num_bytes)


def read_bytes(file: Path, max_bytes: int = MAX_LABEL_FILE_BYTES) -> bytes:
    try:
        if file.stat().st_size > max_bytes:
            raise ValueError(f"it exceeds the limit of {max_bytes // 2**20} MB for this file type")
        return file.read_bytes()
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None


def read_text(file: Path, max_bytes: int = MAX_LABEL_FILE_BYTES) -> str:
    try:
        return read_bytes(file, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def read_json(file: Path) -> Any:
    content = read_bytes(file, MAX_SPLIT_FILE_BYTES)
    try:
        return json.loads(content)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"not valid JSON ({error})") from None


def get_json_list(content: dict[str, Any], key: str) -> list[Any]:
    entries = content.get(key) or []
    if not isinstance(entries, list):
        raise ValueError(f'its "{key}" is not a list')
    return entries


def read_image_list(file: Path) -> list[tuple[str, str]]:
    try:
        return enumerate_lines(read_text(file))
    except ValueError as error:
        raise DataError([Problem(str(file), f"{error}. Save it again, with one image per line.")]) from None


def enumerate_lines(text: str) -> list[tuple[str, str]]:
    """Return ("line N", stripped text) for each non-blank line."""
    return [(f"line {index}", line.strip()) for index, line in enumerate(text.splitlines(), start=1) if line.strip()]


class CaseInsensitiveResolver:
    """Resolves paths as a case-insensitive file system would. Directory listings are cached."""

    def __init__(self) -> None:
        self._get_listing = cache(lambda parent: {normalize_name(path.name): path for path in list_directory(parent)})

    def __call__(self, path: Path) -> Path | None:
        if exists(path):
            return path
        parent = self(path.parent) if 0 < len(path.parts) <= _MAX_DEPTH and path != path.parent else None
        if parent is None:
            return None
        exact = parent / path.name
        return exact if exists(exact) else self._get_listing(parent).get(normalize_name(path.name))


class ImageFinder:
    """Resolves the image paths in one annotation file: whole in `directories`, or as subpaths in the fallbacks."""

    def __init__(self, directories: Sequence[Path], fallback_directories: Sequence[Path]) -> None:
        self.directories, self.fallback_directories = directories, fallback_directories
        self.fallback_paths: dict[str, str] = {}  # resolved file -> path as written
        self._resolve_case = CaseInsensitiveResolver()

    def find(self, raw_path: str) -> str:
        """Return the path of the image, or its expected path if it is missing."""
        raw_path = normalize_separators(raw_path)
        expected = [join_path(directory, raw_path) for directory in self.directories]
        if file := self._find_first_file(expected):
            return file
        fallbacks = [join_path(x, subpath) for subpath in iter_subpaths(raw_path) for x in self.fallback_directories]
        if file := self._find_first_file(fallbacks):
            self.fallback_paths[file] = raw_path
        return file or expected[0]

    def get_problems(self, origin: Path) -> list[Problem]:
        if not self.fallback_paths:
            return []
        count, (file, raw_path) = len(self.fallback_paths), next(iter(self.fallback_paths.items()))
        cause = f"{count} of its image paths do not exist, such as {raw_path!r}, which is read as {file}."
        return [Problem(str(origin), cause, FALLBACK_PATH_REPAIR, count=count)]

    def _find_first_file(self, paths: list[str]) -> str | None:
        for file in paths:
            if is_file(file):
                return file
        resolved = (self._resolve_case(Path(path)) for path in paths)
        return next((str(path) for path in resolved if path and is_file(path)), None)
