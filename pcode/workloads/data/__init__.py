"""Data sets by name, and users' own files. Importing a module here registers its sets."""

from pcode.workloads.data import (  # noqa: F401
    cifar,
    corpora,
    digits,
    femnist,
    generated,
    imagenet,
    libsvm_sets,
    medical,
    mnist,
    stl10,
    svhn,
    tomshardware,
)
from pcode.workloads.data.base import datasets
from pcode.workloads.data.files.choose import choose_reader

datasets.accept_files(choose_reader)

__all__ = ["datasets"]
