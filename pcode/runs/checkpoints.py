"""Checkpoints: a folder for each, with a safetensors file from each rank and then state.json, which completes it."""

import json
import re
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from pcode.durable import replacing, write_text
from pcode.errors import InputError, log, require
from pcode.runs.migrations import upgraded_manifest

FORMAT = 3  # 3 added a private run's secret key and fresh batch-norm statistics, which earlier releases would ignore
SECRET_FILE = "secret.key"  # beside the checkpoints of a private run, until it has ended
Manifest = dict[str, Any]  # the contents of state.json


def write_part(folder: Path, nodes: range, tree: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Write the state of one rank's nodes, and return the file's entry for the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"nodes-{nodes.start}-{nodes.stop - 1}.safetensors"
    with replacing(path) as draft:
        try:
            save_file(dict(_apart(tensors)), draft, metadata={"tree": json.dumps(tree)})
        except SafetensorError as error:
            raise OSError(0, str(error), str(path)) from None
    return {"name": path.name, "start": nodes.start, "stop": nodes.stop, "crc32": _crc32(path)}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / "state.json", json.dumps({"format": FORMAT, **manifest}))


def write_secret(root: Path, secret: str) -> None:
    """Store a private run's key so that only its owner can read it."""
    with replacing(root / SECRET_FILE) as draft:
        draft.touch(mode=0o600)
        draft.write_text(secret, encoding="ascii")


def read_secret(root: Path) -> str | None:
    path = root / SECRET_FILE
    try:
        secret = path.read_text(encoding="ascii", errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Remove it to go on under a new key.") from None
    require(re.fullmatch("[0-9a-f]{64}", secret), f"{path} is damaged. Remove it to go on under a new key.")
    return secret


def forget_secret(root: Path) -> None:
    for path in root.glob(f"*{SECRET_FILE}*"):  # with any draft that a killed writer left
        path.unlink()


def latest_good(root: Path) -> tuple[Path, Manifest] | None:
    """Find the last checkpoint that is whole. One without state.json was never finished, and is no damage."""
    for folder in reversed(by_step(root)):
        if (folder / "state.json").exists():
            try:
                return folder, read_manifest(folder)
            except DamagedError as error:
                log.warning("%s It is passed over.", error)
    return None


def by_step(root: Path) -> list[Path]:
    folders = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name[5:]))


def prune(root: Path, keep: list[Path]) -> None:
    for folder in by_step(root):
        if folder not in keep:
            (folder / "state.json").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


class DamagedError(InputError):
    pass


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        is_later = manifest["format"] > FORMAT
        damaged = [] if is_later else [f["name"] for f in manifest["files"] if _crc32(_inside(folder, f)) != f["crc32"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"The checkpoint {folder} is damaged ({error}).") from None
    except OSError as error:  # it may pass, so the checkpoint must not be given up
        raise InputError(f"The checkpoint {folder} cannot be read just now: {error.strerror}.") from None
    if is_later:
        raise InputError(f"The checkpoint {folder} has format {manifest['format']}, from a later pcode. Upgrade pcode.")
    if damaged:
        raise DamagedError(f"The checkpoint {folder} is damaged: {damaged[0]} is not as it was written.")
    return upgraded_manifest(manifest)


def read_part(
    folder: Path, files: list[dict[str, Any]], node_ranges: Sequence[range], rank: int, kinds: Sequence[np.ndarray]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Read the state of the nodes in `node_ranges[rank]`, however the nodes were divided when it was written.

    A tensor may have a row for each node or for each link. `kinds` gives each node's first row under each such layout.
    """
    nodes = node_ranges[rank]
    opened = [safe_open(_inside(folder, file), "pt") for file in files]
    if [(file["start"], file["stop"]) for file in files] == [(each.start, each.stop) for each in node_ranges]:
        own = opened[rank]
        return json.loads(own.metadata()["tree"]), {name: own.get_tensor(name) for name in own.keys()}  # noqa: SIM118
    if len({file.metadata()["tree"] for file in opened}) > 1:
        raise _tied_to_ranks(folder, "Its state differs between processes", len(files))
    tensors = {}
    for name in opened[0].keys():  # noqa: SIM118
        lengths = [file.get_slice(name).get_shape()[:1] for file in opened]
        starts = next((k for k in kinds if lengths == [[k[f["stop"]] - k[f["start"]]] for f in files]), None)
        if starts is None:
            tensors[name] = opened[0].get_tensor(name)
            if not all(torch.equal(file.get_tensor(name), tensors[name]) for file in opened[1:]):
                raise _tied_to_ranks(folder, f"{name} has no row for each node", len(files))
            continue
        cuts = [starts[np.clip([nodes.start, nodes.stop], f["start"], f["stop"])] - starts[f["start"]] for f in files]
        parts = [file.get_tensor(name)[a:b] for file, (a, b) in zip(opened, cuts, strict=True) if a < b]
        tensors[name] = torch.cat(parts) if parts else opened[0].get_tensor(name)[:0]
    return json.loads(opened[0].metadata()["tree"]), tensors


def _tied_to_ranks(folder: Path, cause: str, count: int) -> InputError:
    return InputError(f"The checkpoint {folder} cannot be divided anew. {cause}. Resume with --processes {count}.")


def _inside(folder: Path, file: dict[str, Any]) -> Path:
    return folder / Path(file["name"]).name


def _apart(tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Copy the tensors that share memory, which safetensors refuses."""
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        yield name, tensor.clone() if storage in seen else tensor
        seen.add(storage)


def _crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            value = zlib.crc32(chunk, value)
    return value
