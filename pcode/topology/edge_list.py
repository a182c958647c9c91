"""Edge lists. Each line has two nodes, perhaps with an arrow between them, and any columns that a header names."""

import ast
import re
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

from pcode.errors import InputError, log, require
from pcode.tables.cells import parse_number
from pcode.tables.lines import Line, join_units, lines_of
from pcode.topology.base import Topology
from pcode.topology.convert import from_weighted_links
from pcode.topology.links import KNOWN, Link, in_order, meaning_of, numbers_of

SENDER = re.compile(r"(source|src|from|sender|start)([ _]?(node|id|nodeid))?|u|i|(node|vertex)[ _]?[1a]")
LISTENER = re.compile(
    r"(target|dst|dest|destination|to|receiver|end)([ _]?(node|id|nodeid))?|v|j|(node|vertex)[ _]?[2b]"
)
ARROW = re.compile(r"(<->|↔|-?->|→|<-|←|--)")
ONE_WAY = {"directed": True, "true": True, "yes": True, "1": True}
ONE_WAY |= dict.fromkeys(("undirected", "mutual", "false", "no", "0"), False)
NAME_COLUMNS = "Name further columns in a header (source target bandwidth latency), and quote names with spaces."
TOP = 10  # lines in which a title and a header may stand


class EdgeList:
    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        rows = text.split("\n")
        # networkx.write_edgelist ends each line with a dict.
        self._dicts = {i: row[row.index("{") :] for i, row in enumerate(rows, 1) if re.match(r"[^#%{]+\{.*\}\s*$", row)}
        bare = [row.partition("{")[0] if i in self._dicts else row for i, row in enumerate(rows, 1)]
        self.lines = lines_of("\n".join(bare))
        above = rows[: self.lines[0].number - 1] if self.lines else []
        comments = [row.strip(' \t#%/"') for row in above]
        self._all_one_way = any(re.match(r"directed( graph\b|\W*$)", row, re.IGNORECASE) for row in comments)
        self._header, self._body = self._find_header(comments)
        self._columns = self._header or ["source", "target", "weight"]
        self._turns = [name for name in self._columns if meaning_of(name)[0] == "turn"]
        self._kinds = [name for name in self._columns if name.lower() in ("type", "directed")]
        self._spellings: dict[str, str] = {}  # the first spelling of each node, by its plain name
        self._node = cache(self._node_named)
        # Whether anything rules out a matrix.
        self.is_certain = bool(self._header or self._dicts or (self.lines and self._ends(self.lines[-1].cells)[2]))

    def topology(self) -> Topology:
        lines = self._body if self._header else self._without_size(self._without_title())
        links = list(map(self._link, lines))
        names = list(self._spellings.values())
        self._require_no_strays(names, links)
        if numbers := numbers_of(names):
            links = [Link(numbers[link.sender], numbers[link.listener], *link[2:]) for link in links]
        return from_weighted_links(in_order(list(dict.fromkeys(numbers.values())) or names), links, str(self.path))

    def _require_no_strays(self, names: list[str], links: list[Link]) -> None:
        """One word among numbers is more likely a title, as in "Ring 6", or a damaged cell, than a node."""
        words = [name for name in names if not numbers_of([name])]
        uses = [link for link in links if words[0] in link[:2]] if len(words) == 1 else []
        if len(uses) == 1 and len(names) > 3:
            raise InputError(
                f"{self.path}, {uses[0].place}: {words[0]!r} is no number, unlike all other nodes. "
                "Give the node a number, or if the line is a title, start it with #."
            )

    def _find_header(self, comments: list[str]) -> tuple[list[str], list[Line]]:
        """Return the names of the columns, which may stand in a comment, and the lines below them."""
        for start, line in enumerate(self.lines[:TOP]):
            if _is_link_between_numbers(line):
                break
            later = self.lines[start + 1 :]
            if (header := _as_header(line.cells)) and not _nodes_in(later) & _nodes_in([line]):
                return header, later
        for comment in reversed(comments[-TOP:]):
            for line in lines_of(comment):
                header = _as_header(line.cells)
                if len(header) > 2 and any(meaning_of(name)[0] in KNOWN for name in header):
                    return header, self.lines
        return [], self.lines

    def _without_title(self) -> list[Line]:
        """Drop the leading lines that cannot be links."""
        lines = self.lines
        while len(lines) > 1 and len(self.lines) - len(lines) < TOP:
            first, rest = lines[0].cells, lines[1:]
            if parse_number(first[0]) is not None or self._ends(first)[2]:
                break
            is_shaped_like_link = len(first) == 2 or (len(first) == 3 and parse_number(first[2]) is not None)
            is_apart = not _nodes_in(rest) & _nodes_in(lines[:1])
            if is_shaped_like_link and not (is_apart and all(map(_is_link_between_numbers, rest[1:] or rest))):
                break
            words = {_plain(cell) for cell in first if parse_number(cell) is None}
            names_a_node = len(first) <= 4 and words & _nodes_in(rest)
            if not is_shaped_like_link and (names_a_node or _nodes_in(lines[:1]) <= _nodes_in(rest)):
                break
            lines = rest
        return lines

    def _without_size(self, lines: list[Line]) -> list[Line]:
        """A first line may give the number of nodes, and then that of links."""
        first, rest = lines[0].cells, lines[1:]
        if not (rest and len(first) <= 2 and all(cell.isdecimal() for cell in first)):
            return lines
        nodes = _nodes_in(rest)
        pairs = {frozenset(line.cells[:2]) for line in rest} if int(first[0]) == len(nodes) else set()
        fits = int(first[0]) == len(nodes) and (len(first) == 1 or int(first[1]) in (len(rest), len(pairs)))
        if len(first) == 1 and not fits:
            raise InputError(
                f"{self.path}, line {lines[0].number}: it gives {first[0]} nodes, but {len(nodes)} have links."
            )
        if fits and len(set(first)) == 2 and set(first) <= nodes and frozenset(first) not in pairs:
            raise InputError(
                f"{self.path}, line {lines[0].number}: {' '.join(first)} may be a link, or the numbers of nodes and "
                "links. Move it down if it is a link, and otherwise start it with #."
            )
        if fits:
            log.info("%s: line %d is taken for the size of the graph.", self.path, lines[0].number)
        return rest if fits else lines

    def _node_named(self, cell: str) -> str:
        """Return the node's first spelling, or nothing if the cell is empty or a fraction."""
        return self._spellings.setdefault(_plain(cell), cell) if cell and not (parse_number(cell) or 0) % 1 > 0 else ""

    def _link(self, line: Line) -> Link:
        where, columns = f"{self.path}, line {line.number}", self._columns
        first, second, arrow, rest = self._ends(line.cells)
        cells = [first, second, *rest]
        if len(cells) > len(columns):
            hint = "" if self._header else f" {NAME_COLUMNS}"
            raise InputError(f"{where}: expected at most {len(columns)} cells, but found {cells[:12]}.{hint}")
        values: dict[str, Any] = dict(zip(columns, cells, strict=False))
        source, target = values.pop("source", ""), values.pop("target", "")
        if self._header and (source.lower(), target.lower()) == ("source", "target"):
            require("source" in self._spellings, f"{where}: the header is repeated. Remove it.")
        sender, listener = self._node(source), self._node(target)
        if not (sender and listener):
            raise InputError(f"{where}: expected the two nodes of a link, but found {line.cells[:12]}.")
        if not all(map(values.get, self._turns)):
            raise InputError(f"{where}: this link has no turn. Give it one.")
        if values and not self._header and parse_number(values["weight"]) is None:
            raise InputError(f"{where}: the weight {values['weight']!r} is not a number. {NAME_COLUMNS}")
        one_way = arrow not in ("<->", "↔", "--") if arrow else self._all_one_way
        for key in self._kinds:
            if values.get(key, "").lower() in ONE_WAY:
                one_way = ONE_WAY[values.pop(key).lower()]
        if arrow in ("<-", "←"):
            sender, listener = listener, sender
        return Link(sender, listener, one_way, values | self._dict_on(line, where), f"line {line.number}")

    @staticmethod
    def _ends(cells: list[str]) -> tuple[str, str, str, list[str]]:
        """Return the first two cells, the arrow between them if there is one, and the other cells."""
        if len(cells) > 2 and ARROW.fullmatch(cells[1]):
            return cells[0], cells[2], cells[1], cells[3:]
        parts = [part.strip() for part in ARROW.split(cells[0])]
        if len(parts) == 3 and (parts[1] != "--" or len(cells) == 1 or " --" in cells[0]):
            return parts[0], parts[2], parts[1], cells[1:]
        return cells[0], "".join(cells[1:2]), "", cells[2:]

    def _dict_on(self, line: Line, where: str) -> dict[str, Any]:
        try:
            return dict(ast.literal_eval(self._dicts[line.number][:1000]).items()) if line.number in self._dicts else {}
        except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
            raise InputError(f"{where}: what is in braces must be plain values, as in {{'latency': 0.01}}.") from None


def _as_header(cells: list[str]) -> list[str]:
    """Return the headings, with the two ends named source and target, or nothing if these cells are no header."""
    names = join_units(cells)
    ends = [next((i for i, name in enumerate(names) if end.fullmatch(name.lower())), -1) for end in (SENDER, LISTENER)]
    if min(ends) < 0:
        if len(names) > 8 or not any(meaning_of(name)[0] in KNOWN for name in names[2:]):
            return []
        ends = [0, 1]
    names[ends[0]], names[ends[1]] = "source", "target"
    return [name if name not in names[:i] else f"{name} " + " " * i for i, name in enumerate(names)]


def _plain(name: str) -> str:
    """Normalise the case, spacing and final punctuation of a node's name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".,;")


def _nodes_in(lines: list[Line]) -> set[str]:
    return set(map(_plain, {cell for line in lines for cell in line.cells[:2] if cell}))


def _is_link_between_numbers(line: Line) -> bool:
    first, second, *_ = EdgeList._ends(line.cells)
    return parse_number(first) is not None and parse_number(second) is not None
