"""An anonymous archive of a comparison or a sweep, from which a reviewer can run it again.

Nothing is copied from the folder as it is. The records are rewritten without local paths, and the report and the
figures are drawn again from those.
"""

import getpass
import hashlib
import json
import os
import re
import socket
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

import yaml

from pcode import durable
from pcode.errors import InputError, log, require, silenced
from pcode.experiments.sweep.file import VERSION
from pcode.optim import algorithms
from pcode.own_files import NAME_THE_FILE, OwnFiles
from pcode.parameters import FLAGS
from pcode.parameters.reading import AUTO
from pcode.runs import RunFolder, load
from pcode.runs.folder import ENDED
from pcode.runs.provenance.identity import BESIDE_PLUGIN
from pcode.runs.provenance.reads import digest_of_path
from pcode.runs.table import run_folders
from pcode.training.describe import shared_graph_and_split
from pcode.training.plugins import modules_beside

Record = dict[str, Any]

PACKED = ("graph_topology", "device_file", "availability")  # The files that other flags name are taken for data.
# These are the names of many accounts and machines, and ordinary words too.
_NAME_NOBODY = {"root", "user", "admin", "ubuntu", "runner", "localhost", "pcode", "test", "data", "node", "server"}
_ABSOLUTE_PATH = r"(?<![\w.)\]}/:*!-])/[\w.-]+/[\w.-]+|\b[A-Z]:\\+\w+"
_SCRIPT = """#!/bin/sh
# This repeats every run into the folder rerun. Its arguments go to the sweep, as in: sh run.sh --jobs 4
set -e
cd "$(dirname "$0")"
pcode sweep {config} --out rerun "$@"
pcode report rerun
pcode table rerun --rank True -o rerun/ranking.csv
"""
_README = """# Supplement

Install pcode{commit}, with the versions in `versions.txt`. Then run:

    sh run.sh

This repeats every run, and writes `rerun/report.html` and `rerun/ranking.csv`. Compare them with those in `results`.
Another kind of processor may round differently.

- `{config}` has the settings and seeds of every method.{tuned}
- `results` has the report, figures and tables, and a folder with the settings and metrics of each run.
{files}"""


def export(folder: str | os.PathLike, path: str | os.PathLike | None = None) -> Path:
    """Write the archive, by default to FOLDER/supplement.zip, and return its path."""
    root = Path(folder).expanduser()
    archive, own = root / "supplement.zip" if path is None else Path(path).expanduser(), OwnFiles(root, NAME_THE_FILE)
    require(archive.suffix.lower() == ".zip", f"The supplement is a ZIP archive, so end {archive} in .zip.")
    graph_and_split = shared_graph_and_split([root], load(root))
    own.require_free([archive] * (path is None))
    with tempfile.TemporaryDirectory() as temporary:
        contents = Path(temporary)
        _fill(contents, root, graph_and_split)
        try:
            archive.parent.mkdir(parents=True, exist_ok=True)
            with own.replacing(archive) if path is None else durable.replacing(archive) as draft:
                _pack(contents, draft)
        except OSError as error:
            raise InputError(f"Cannot write {archive}: {error.strerror}. {NAME_THE_FILE}.") from None
    return archive


class _Files:
    """The files that the runs need, each with its place in the supplement."""

    def __init__(self) -> None:
        self.packed: dict[str, Path] = {}
        self.data: dict[str, Path] = {}
        self.renamed: dict[str, str] = {}  # It maps the values of flags to those in the supplement.

    def anonymous(self, record: Record) -> Record:
        """Return the record as it would be if the run had been started in the supplement's folder."""
        settings, home, used = dict(record["settings"]), Path(record.get("directory", ".")), set(record["used"])
        home = home if home.is_dir() else Path()
        plugins = [_resolved(home, each) for each in settings.get("plugin") or ()]
        places = {_resolved(home, settings["data_dir"]): "data"}
        for name, value in settings.items():
            if name in FLAGS and FLAGS[name].kind not in ("result", "report"):
                settings[name] = value if name == "method" else FLAGS[name].default
            is_own_file = name not in FLAGS and isinstance(value, str) and os.path.isfile(home / value)  # noqa: PTH113
            if name in used - {"data_dir"} and (name in record.get("files", {}) or is_own_file):
                source = _resolved(home, value)
                _require_unchanged(source, record["files"].get(name) if source.is_file() else None)
                place = places[source] = f"{'files' if name in PACKED else 'data'}/{source.name}"
                settings[name] = self.renamed[value] = self._add(
                    self.packed if name in PACKED else self.data, place, source
                )
        settings |= {"data_dir": "data", "plugin": [self._add_plugin(each, record) for each in plugins]}
        places = dict.fromkeys([home.resolve(), *(each.parent for each in plugins)], "") | places
        read = {}
        for name, digest in record.get("read", {}).items():
            source = _resolved(home, name.replace(BESIDE_PLUGIN, str(plugins[0].parent)) if plugins else name)
            _require_unchanged(source, digest)
            known = next((each for each in (source, *source.parents) if each in places), None)
            place = Path(places[known], source.relative_to(known)).as_posix() if known else f"data/{source.name}"
            read[place if place in self.packed else self._add(self.data, place, source)] = digest
        return record | {"settings": settings, "directory": ".", "read": read, "error": None}

    def checksums(self) -> str:
        """Return the lines that `sha256sum --check` reads."""
        lines = {}
        for place, source in self.data.items():
            if not source.exists():
                log.warning("%s is gone, so the supplement has its checksum only in each run.json.", source)
            for file in filter(Path.is_file, [source, *source.rglob("*")]):
                with file.open("rb") as stream:
                    name = Path(place, file.relative_to(source)).as_posix()
                    lines[name] = f"{hashlib.file_digest(stream, 'sha256').hexdigest()}  {name}\n"
        return "".join(lines[name] for name in sorted(lines))

    def _add_plugin(self, plugin: Path, record: Record) -> str:
        for source in (plugin, *modules_beside(plugin)):
            place = source.relative_to(plugin.parent).as_posix()
            is_new = place not in self.packed
            self._add(self.packed, place, source)
            if is_new and source.stat().st_mtime > datetime.fromisoformat(record["started"]).timestamp() + 1:
                log.warning(
                    "%s was saved after the runs. If its code has changed, repeat them and export again.", source
                )
        return plugin.name

    def _add(self, files: dict[str, Path], place: str, source: Path) -> str:
        require(files is self.data or source.is_file(), f"The runs need {source}, which is gone. Put it back.")
        other = files.setdefault(place, source)
        require(
            other == source or digest_of_path(other) == digest_of_path(source),
            f"Both {other} and {source} would become {place}. Rename one, and repeat its runs.",
        )
        return place


def _resolved(home: Path, path: str) -> Path:
    return Path(os.path.normpath(home.resolve() / Path(path).expanduser()))


def _require_unchanged(source: Path, digest: str | None) -> None:
    require(
        not digest or digest_of_path(source) in (digest, ""),
        f"{source} has changed since the runs read it, so a reviewer would get other results. Repeat the runs first.",
    )


def _fill(contents: Path, root: Path, graph_and_split: tuple) -> None:
    from pcode import plots
    from pcode.plots.comparison import read_search

    files, records, texts = _Files(), [], dict[str, bytes]()
    for path in run_folders(root):
        record = _exportable(path)
        records.append(files.anonymous(record))
        place = f"results/{path.relative_to(root).as_posix() if path != root else 'run'}"
        texts[f"{place}/run.json"] = json.dumps(records[-1], indent=1, ensure_ascii=False).encode()
        texts[f"{place}/metrics.csv"] = (path / "metrics.csv").read_bytes()
    search = {name: each.replace(files.renamed) for name, each in read_search(root).items()}
    texts |= {
        f"results/{name}.csv": plots.format_table(search[name], "csv").encode() for name in {"trials"} & {*search}
    }
    texts |= {place: source.read_bytes() for place, source in files.packed.items()}
    texts |= {name: text.encode() for name, text in _instructions(records, files).items()}
    _require_anonymous(texts, files.packed)
    for place in list(texts):
        (contents / place).parent.mkdir(parents=True, exist_ok=True)
        (contents / place).write_bytes(texts.pop(place))
    if files.data:
        log.warning("Data are not packed. A reviewer needs: %s.", ", ".join(sorted(files.data)[:10]))
    with silenced():  # The comparison has given its cautions already.
        graph, split = graph_and_split
        results = contents / "results"
        plots.write_comparison(
            results, load(results), search.get("trials"), search.get("ranges"), graph=graph, split=split
        )


def _exportable(path: Path) -> Record:
    record = RunFolder(path).read_record()
    require(
        record["status"] in ENDED and record["status"] != "failed",
        f"The run in {path} is {record['status']}. Repeat the command that started it, and export once it has ended.",
    )
    in_memory = [*record.get("objects", ()), *record.get("in_memory", ())]
    require(
        not in_memory,
        f"The run in {path} took its {next(iter(in_memory), '')} from a script or a notebook, which cannot be packed. "
        "Register it in a plugin, and repeat the runs.",
    )
    return record


def _instructions(records: list[Record], files: _Files) -> dict[str, str]:
    sweep, sums = _as_sweep(records), files.checksums()
    config = "winners.yaml" if "tuned" in sweep else "sweep.yaml"
    commits = sorted({each["git_commit"] for each in records if each.get("git_commit")})
    versions = sorted({f"{name} {version}\n" for each in records for name, version in each["versions"].items()})
    notes = [f"- `{place}` is needed by the runs.\n" for place in files.packed]
    if files.data:
        notes.append(
            "- Data are not included. pcode downloads the public sets that it knows, and other files belong where "
            "`data.sha256` says. `sha256sum --check data.sha256` shows whether yours are the same.\n"
        )
    readme = _README.format(
        commit=f" at commit {' or '.join(commits)}" if commits else "",
        config=config,
        tuned=" A search found them, and it is not repeated." * ("tuned" in sweep),
        files="".join(notes),
    )
    return {
        config: yaml.safe_dump(sweep, sort_keys=False, allow_unicode=True, width=120, default_flow_style=None),
        "README.md": readme,
        "run.sh": _SCRIPT.format(config=config),
        "versions.txt": "".join(versions),
    } | ({"data.sha256": sums} if files.data else {})


def _as_sweep(records: list[Record]) -> Record:
    """Return a sweep with a point of a grid for each distinct run."""
    points: dict[str, list[Record]] = defaultdict(list)
    for record in sorted(records, key=lambda each: each.get("place") or 0):
        own, flags = points[record["settings"].get("method") or record["settings"]["optimizer"]], _flags(record)
        own += [flags] * (flags not in own)
    base, methods = _common((flags for own in points.values() for flags in own), ["optimizer"]), {}
    for label, own in points.items():
        methods[label] = shared = _common(own, base)
        rest = [{name: value for name, value in each.items() if name not in base | shared} for each in own]
        require(
            not any("plugin" in each for each in rest),
            f"The runs of {label} have different plugins. Export each sweep from a folder of its own.",
        )
        shared |= {"grid": {"runs": rest}} if any(rest) else {}
    notes = {json.dumps(each["tuned"]): each["tuned"] for each in records if each.get("tuned")}
    sweep = {"version": VERSION, "base": base, "methods": methods, "seeds": _seeds(records)}
    return json.loads(json.dumps(sweep | ({"tuned": list(notes.values())} if notes else {})))


def _flags(record: Record) -> Record:
    """Return the flags that were given and that shape the run, with the mark of the study that found them."""
    settings, given, note = record["settings"], set(record["given"]), record.get("tuned") or {}
    shaping = {name for name in record["used"] if name not in FLAGS or FLAGS[name].kind in ("result", "report")}
    names = given & {*shaping, *record.get("files", ()), "plugin", "published"} | {"optimizer"}
    names -= {"manual_seed", "method", "data_dir", "config"}
    flags = {name: AUTO if name in record.get("auto", ()) else each for name, each in settings.items() if name in names}
    mark = {name: note[name] for name in ("axis", "point", "study", "studies") if name in note}
    return flags | ({"tuned": mark} if mark else {})


def _common(runs: Iterable[Record], apart: Iterable[str]) -> Record:
    first, *others = runs
    names = (name for name in first if name not in {"tuned", *apart})
    return {name: first[name] for name in names if all(name in each and each[name] == first[name] for each in others)}


def _seeds(records: list[Record]) -> list[int]:
    """Order the seeds so that dealing them out in turn gives each study its own."""
    of_study = defaultdict(set)
    for record in records:
        if (record.get("tuned") or {}).get("studies", 1) > 1:
            of_study[record["tuned"]["study"]].add(record["settings"]["manual_seed"])
    turns = zip_longest(*(sorted(of_study[study]) for study in sorted(of_study)))
    dealt = [seed for turn in turns for seed in turn if seed is not None]
    return list(dict.fromkeys([*dealt, *sorted(each["settings"]["manual_seed"] for each in records)]))


def _require_anonymous(texts: dict[str, bytes], sources: dict[str, Path]) -> None:
    """Code and labels cannot be rewritten safely, so one that tells who made it is refused."""
    names = {socket.gethostname().partition(".")[0], Path.home().name}
    with suppress(KeyError, OSError):  # An account may have no name.
        names.add(getpass.getuser())
    own_words = re.findall("[a-z0-9]+", " ".join([*FLAGS, *algorithms]))  # Every record holds "adam" and "max".
    names = {name.lower() for name in names if len(name) > 2} - set(own_words) - _NAME_NOBODY
    telling = (rf"(?i:(?<![a-z0-9]){re.escape(name)}(?![a-z0-9]))" for name in names)
    pattern = re.compile("|".join([_ABSOLUTE_PATH, *telling]))
    for place, content in texts.items():
        text = content.decode(errors="replace")
        # The pattern is slow, and long tables of numbers hold nothing that it needs.
        is_suspect = any(map(text.lower().__contains__, ["/", "\\", *names]))
        for number, line in enumerate([place, *(text.splitlines() if is_suspect else ())]):
            if found := pattern.search(line):
                where = f"{sources.get(place, place)}{f', line {number},' * (number > 0)}"
                remedy = "Remove it" if place in sources else "Change that setting or label, and repeat the runs"
                raise InputError(f"{where} holds {found[0]!r}, which would tell a reviewer who you are. {remedy}.")


def _pack(contents: Path, path: Path) -> None:
    """The entries have no dates, owners or modes of this machine."""
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(each for each in contents.rglob("[!.]*") if each.is_file()):
            entry = zipfile.ZipInfo(file.relative_to(contents).as_posix())
            entry.external_attr = (0o100755 if file.suffix == ".sh" else 0o100644) << 16
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
