"""Algorithms by name: a file each, a folder for each family. Every module here is imported, which registers it."""

import importlib
import pkgutil

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction, directions
from pcode.optim.settings import Progress

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["Algorithm", "Direction", "Progress", "algorithms", "directions"]
