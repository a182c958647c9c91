"""Kernels that treat each entry alike."""

import numpy as np
import torch

from pcode.kernels.dispatch import Kernel
from pcode.rows import Rows

_NAMES = ("uint8", "int8", "int16", "int32", "int64", "float32", "float64")
NUMPY_TYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}


@Kernel
def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Changes of type take much of a quantizer's time."""
    return values.to(dtype)


@cast.tuned(when=lambda values, dtype: values.dtype != dtype and dtype in NUMPY_TYPES)
def _cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with np.errstate(invalid="ignore"):  # a diverged run is reported elsewhere
        return torch.from_numpy(values.numpy().astype(NUMPY_TYPES[dtype]))


@Kernel
def difference(x: Rows, y: Rows, columns: slice) -> Rows:
    return x[:, columns] - y[:, columns]


@difference.tuned(when=lambda x, y, columns: x.shape[1] < 4096)
def _difference(x: Rows, y: Rows, columns: slice) -> Rows:
    """torch takes longer to cut out short rows than to subtract them."""
    return torch.from_numpy(x.numpy()[:, columns] - y.numpy()[:, columns])


@Kernel
def is_negative(v: Rows) -> torch.Tensor:
    return v < 0


@is_negative.tuned()
def _is_negative(v: Rows) -> torch.Tensor:
    return torch.from_numpy(v.numpy() < 0)


@Kernel
def fresh_like(x: Rows) -> Rows:
    """Uninitialised rows, for every step."""
    return torch.empty_like(x)


@fresh_like.tuned(when=lambda x: x.nbytes >= 2**25)
def _fresh_like(x: Rows) -> Rows:
    """A large block is faulted in anew each time, and only NumPy asks for huge pages."""
    return torch.from_numpy(np.empty(x.nbytes, np.uint8)).view(x.dtype).view(x.shape)


@Kernel
def pack_bits(bits: torch.Tensor) -> torch.Tensor:
    """Each row's flags, eight to a byte and the first in the lowest place."""
    eights = torch.nn.functional.pad(bits.clamp(max=1), (0, -bits.shape[1] % 8))
    eights = eights.unflatten(1, (eights.shape[1] // 8, 8))
    return (eights << bit_places(bits)).sum(dim=2, dtype=torch.uint8)


@pack_bits.tuned()
def _pack_bits(bits: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.packbits(bits.numpy(), axis=1, bitorder="little"))


@Kernel
def unpack_bits(packed: torch.Tensor) -> torch.Tensor:
    return (packed[:, :, None] >> bit_places(packed) & 1).flatten(1)


@unpack_bits.tuned()
def _unpack_bits(packed: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.unpackbits(packed.numpy(), axis=1, bitorder="little"))


def bit_places(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
