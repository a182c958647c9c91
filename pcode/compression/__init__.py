"""Compressors by name, and their wire format. Importing a module here registers its compressors."""

from pcode.compression import half, low_rank, natural, qsgd, random_k, sign, top_k  # noqa: F401
from pcode.compression.base import Compressor, Fields, Uncompressed, chained, compressors
from pcode.compression.sparsifier import Sparsifier

# The pair that SPARQ-SGD uses has an entry of its own, so that lists show it.
compressors.register("compress_top_k+sign")(chained(top_k.TopK, sign.Sign))

__all__ = ["Compressor", "Fields", "Sparsifier", "Uncompressed", "compressors"]
