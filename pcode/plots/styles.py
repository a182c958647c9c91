"""The colour, marker and dashes of each series."""

import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pcode.errors import did_you_mean, require
from pcode.plots.series import Series, by_method

# Okabe and Ito's colours for colour-blind readers, less the yellow that vanishes on white, and then others that
# such readers can tell from all before.
COLORS = (
    *("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#332288", "#999933"),
    *("#7700ff", "#0000dd", "#554400", "#aa55ff", "#5533cc", "#cc2233", "#66bb66", "#bb0088", "#dd22cc"),
)
MARKERS = ("o", "s", "^", "D", "v", "p", "<", "h", ">", "d", "*")
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))

# In the order of their colours, each with the name that papers give it.
_USUAL = {
    "sgd": "dpsgd",
    "parallel_choco_v": "chocosgd",
    "ticopd": "ticopd",
    "detag": "detag",
    "sparq_sgd": "sparqsgd",
    "docom_v": "docom",
    "gnsd": "gnsd",
    "lead": "lead",
    "beer_v": "beer",
    "motef": "motef",
    "cp_sgd": "cpsgd",
    "cedas": "cedas",
    "fspda": "fspda",
    "gt_hsgd": "gthsgd",
    "exact_diffusion": "exactdiffusion",
    "deep_squeeze": "deepsqueeze",
    "nids": "nids",
    "extra": "extra",
    "parallel_choco": "chocosgd",
}
GREYS = {"no communication": "#aaaaaa", "all-reduce": "#666666"}


@dataclass(frozen=True)
class Style:
    color: Any
    marker: str
    linestyle: Any


def place_of(series: Series) -> tuple[int, float]:
    """Return a place in the palette and a shade from −1 to 1, which depend on no other method in the figure.

    An optimizer has its own colour. What a label adds to its name moves that along, alike for all that add the same.
    """
    optimizer, label = str(series.settings.get("optimizer") or ""), _letters(series.method)
    names = (_letters(optimizer), _USUAL.get(optimizer, ""))
    shared = max(k for name in names for k in range(len(name) + 1) if label.startswith(name[:k]))
    addition = label[shared:] if shared >= min(3, len(optimizer) or 3) else series.method
    # The usual compressor of the examples keeps the optimizer's own colour, so that their figures have the best ones.
    addition = "" if addition == "top10%" else addition
    place = list(_USUAL).index(optimizer) if optimizer in _USUAL else _hash(optimizer)
    is_own = optimizer in _USUAL and not addition
    return (place + _hash(addition)) % len(COLORS), 0.0 if is_own else _hash(series.method[::-1]) % 2001 / 1000 - 1


def styles_of(
    all_series: Sequence[Series], colors: Mapping[str, Any] | None, dots: Collection[str] = ()
) -> dict[str, Style]:
    """Return the style of each label. A method's series share its colour, and differ in tint, marker and dashes.

    Those in `dots` are plain dots. Methods whose colours happen to be alike differ in marker and dashes too.
    """
    from matplotlib.colors import is_color_like, to_rgb

    methods, colors = by_method(all_series), colors or {}
    for method, color in colors.items():
        require(method in methods, f"colors names {method}, which is not drawn.{did_you_mean(method, methods)}")
        require(is_color_like(color), f"{color!r} is not a colour. Give {method} one such as '#0072b2'.")
    found: dict[str, Style] = {}
    taken = [0] * len(COLORS)
    for method, group in sorted(methods.items()):
        (place, shade), labels = place_of(group[0]), list(dict.fromkeys(s.label for s in group if s.label not in dots))
        rgb = tuple(part + 0.2 * shade * (1 - part if shade > 0 else part) for part in to_rgb(COLORS[place]))
        rgb = (abs(shade) / 3,) * 3 if place == 0 else rgb
        is_grey = method in GREYS
        rgb = to_rgb(colors.get(method, GREYS[method] if is_grey else rgb))
        first = 1 if is_grey else 0 if method in colors else taken[place]
        taken[place] += 0 if is_grey or method in colors else len(labels)
        found |= {series.label: Style((*rgb, 0.5), ".", "") for series in group}
        for number, label in enumerate(labels):
            tint = min(0.15 * number, 0.5 * number / max(1, len(labels) - 1))
            color = tuple(part + (1 - part) * tint for part in rgb)
            style = first + number
            found[label] = Style(color, MARKERS[(place + style) % len(MARKERS)], DASHES[style % len(DASHES)])
    return found


def method_styles(all_series: Sequence[Series]) -> dict[str, Style]:
    """Return one style for each method, whatever its settings."""
    return styles_of([replace(series, varied=[]) for series in all_series], None)


def _letters(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())


def _hash(text: str) -> int:
    """Return a stable hash, which is 0 for the empty text."""
    return zlib.crc32(text.encode(errors="replace"))
