"""Changes of type, which take much of a quantizer's time."""

import numpy as np
import torch

from pcode.rows import suits_numpy

_NAMES = ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")
NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}


def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`values.to(dtype)`, by NumPy where possible, since it is up to three times quicker at this."""
    if values.dtype == dtype or dtype not in NUMPY_TYPES or not suits_numpy(values):
        return values.to(dtype)
    with np.errstate(invalid="ignore"):  # a diverged run is reported elsewhere
        return torch.from_numpy(values.numpy().astype(NUMPY_TYPES[dtype]))
