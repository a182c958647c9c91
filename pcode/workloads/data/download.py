"""Checked downloads that are atomic, and safe when several processes want the same file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from pcode.durable import lock_for
from pcode.errors import InputError, log
from pcode.reads import unwatched

_is_offline = ContextVar("offline", default=False)


@dataclass(frozen=True)
class Remote:
    url: str
    md5: str | None  # None where the publisher gives no checksum

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[-1]


def folder_of(data_dir: str, name: str, *marks: str) -> Path:
    """`data_dir`/`name`, unless only `data_dir` itself holds one of the files or folders `marks`."""
    root = Path(data_dir).expanduser()
    holding = (folder for folder in (root / name, root) if any((folder / mark).exists() for mark in marks))
    return next(holding, root / name)


def fetch(remotes: Sequence[Remote], folder: Path, mirror: str | None = None) -> list[Path]:
    """The files in `folder`, downloading those that are missing, from `mirror` if it is given."""
    paths = [folder / remote.name for remote in remotes]
    try:
        for remote, path in zip(remotes, paths, strict=True):
            if not path.exists():
                _download(f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url, remote.md5, path)
    except (OSError, ValueError) as error:
        missing = "".join(f"\n  {remote.url}" for remote in remotes if not (folder / remote.name).exists())
        cause = "its checksum is wrong" if "hash of downloaded file" in str(error) else _short(error)
        raise InputError(
            f"Could not download {path.name}: {cause}. Place these files in {folder}, or set --data_dir:{missing}"
        ) from None
    return paths


@contextmanager
def offline() -> Iterator[None]:
    token = _is_offline.set(True)
    try:
        yield
    finally:
        _is_offline.reset(token)


def _download(url: str, md5: str | None, path: Path) -> None:
    import pooch

    if _is_offline.get():
        raise OSError("nothing is downloaded here")
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock_for(path), unwatched():
        if not path.exists():
            log.info("Downloading %s", url)
            pooch.get_logger().setLevel("WARNING")
            pooch.retrieve(url, f"md5:{md5}" if md5 else None, fname=path.name, path=path.parent)


def _short(error: Exception) -> str:
    unreachable = any(word in type(error).__name__ for word in ("Connection", "Proxy", "Timeout"))
    return "the server cannot be reached" if unreachable else str(error)
