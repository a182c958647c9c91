"""From the compression flags to the codec of a run."""

from collections.abc import Mapping
from typing import Any

import torch

from pcode.compression.base import Compressor, Uncompressed, compressors
from pcode.compression.codec import Codec
from pcode.compression.top_k import TopK, TopKCodec
from pcode.errors import log
from pcode.rows import Layout


def build_codec(comm_op: str | None, settings: Mapping[str, Any], layout: Layout, like: torch.Tensor) -> Codec:
    return codec_of(build_compressor(comm_op, settings, like.dtype), comm_op, settings, layout, like)


def build_compressor(comm_op: str | None, settings: Mapping[str, Any], dtype: torch.dtype) -> Compressor:
    """It checks its flags, and needs no model."""
    return compressors.build(comm_op, {**settings, "dtype": dtype}) if comm_op else Uncompressed()


def codec_of(
    compressor: Compressor, comm_op: str | None, settings: Mapping[str, Any], layout: Layout, like: torch.Tensor
) -> Codec:
    if settings.get("compress_whole_model"):
        layout = Layout([(layout.width,)])
    if type(compressor) is TopK and type(compressor.quantizer) is Uncompressed:
        codec: Codec = TopKCodec(compressor, layout, like)
    else:
        codec = Codec(compressor, layout, like)
    if caution := compressor.caution(layout.sizes):
        log.warning("%s", caution)
    elif codec.is_lossless and type(compressor) is not Uncompressed:
        log.warning("--comm_op %s finds no tensor of this model to compress, so all are sent whole.", comm_op)
    return codec
