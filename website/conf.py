"""Sphinx's settings for `make site`."""

import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE), str(HERE.parent)]

project = "pcode"
release = tomllib.loads((HERE.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
extensions = ["myst_parser", "site_pages", "site_formulas"]

# Only Markdown that GitHub reads in the same way, but for the colon fences of the generated reference.
myst_enable_extensions = ["colon_fence", "dollarmath"]
myst_fence_as_directive = ["math"]
myst_dmath_allow_space = False
myst_dmath_allow_digits = False
myst_heading_anchors = 6
myst_update_mathjax = False
smartquotes = False  # they would make a dash of a flag's two hyphens
highlight_language = "text"

maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"pcode {release}"
html_static_path = ["static"]
html_css_files = ["pcode.css"]
html_math_renderer = "svg"
html_copy_source = False
html_show_copyright = False
html_domain_indices = False
html_show_search_summary = False  # an excerpt needs a fetch, which browsers refuse under file://
