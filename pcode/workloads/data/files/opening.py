"""Text files that may be compressed, or too large to hold at once."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pcode.errors import InputError
from pcode.textfile import read_text

PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
STREAMED_BYTES = 2**28  # a larger file was written by a program, and is taken to be UTF-8
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The unpacked content. Compression is told by content, since browsers unpack a download and keep its name."""
    try:
        with (_unpacker(path) or open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged ({error})"
        raise InputError(f"Cannot read {path}: {cause}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        if _unpacker(path) or path.stat().st_size > STREAMED_BYTES:
            yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
        else:
            yield io.TextIOWrapper(io.BytesIO(read_text(path).encode()), encoding="utf-8")


def whole_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def held_out_path(test_data: str) -> Path:
    path = Path(test_data).expanduser()
    if not path.exists():
        raise InputError(f"--test_data {test_data} does not exist.")
    return path


def _unpacker(path: Path) -> Callable[..., Any] | None:
    with path.open("rb") as file:
        start = file.read(8)
    return next((opener for mark, opener in _OPENERS.items() if start.startswith(mark)), None)
