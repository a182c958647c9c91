"""Typesets formulas as SVG while the site is built, so that a reader needs no script and no font."""

import re
from xml.etree import ElementTree

import ziamath
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator

SIZE = 24
UNITS_PER_EM = SIZE / 1.1  # the formulas' font is smaller to the eye than that of the text
logger = logging.getLogger(__name__)


def drawn(node: nodes.Element, inline: bool) -> str:
    latex = node.astext().strip()
    try:
        formula = ziamath.Latex(latex, size=SIZE, color="currentColor", inline=inline)
        svg = formula.svgxml()
    except Exception as error:  # the parser's errors share no base class
        logger.warning("Cannot typeset %s: %r", latex, error, location=node)
        return ""
    # The parser passes on what it does not know as if it were a variable's name.
    for command in re.findall(r"\\[A-Za-z]+", "".join(formula.mathml.itertext())):
        logger.warning("Cannot typeset %s: %s is unknown", latex, command, location=node)
    _, top, width, height = (float(number) / UNITS_PER_EM for number in svg.attrib["viewBox"].split())
    svg.attrib |= {"class": "formula", "role": "img", "aria-label": latex}
    svg.attrib |= {"width": f"{width:.3f}em", "height": f"{height:.3f}em"}
    svg.set("style", f"vertical-align: {-top - height:.3f}em")
    return ElementTree.tostring(svg, encoding="unicode")


def write_inline(translator: HTML5Translator, node: nodes.math) -> None:
    translator.body.append(drawn(node, inline=True))
    raise nodes.SkipNode


def write_displayed(translator: HTML5Translator, node: nodes.math_block) -> None:
    translator.body.append(f'<div class="displayed-formula">{drawn(node, inline=False)}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    ziamath.config.svg2 = False  # plain paths: the ids of symbols would clash between the formulas of a page
    ziamath.config.precision = 2
    app.add_html_math_renderer("svg", (write_inline, None), (write_displayed, None))
