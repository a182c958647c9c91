"""The catalogue of data sets and models. Importing this package registers them all."""

from pcode.workloads.data import datasets
from pcode.workloads.models import models
from pcode.workloads.recommenders import ngcf, ratings, records, sequence  # noqa: F401

__all__ = ["datasets", "models"]
