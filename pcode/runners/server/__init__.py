"""The parameter server. Importing this package registers it."""

from pcode.runners.server import algorithm  # noqa: F401
