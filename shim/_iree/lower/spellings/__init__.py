"""Our own decompositions, for operators that IREE does not get right and torch cannot help with."""

from .. import attention
from . import fourier, indexing, layers, resampling

SPELLINGS = (
    attention.of_any_kind,
    fourier.stft,
    fourier.rfft,
    indexing.split_with_sizes,
    indexing.index_fill,
    indexing.embedding_bag,
    indexing.multinomial,
    layers.instance_norm,
    layers.multi_head_attention,
    layers.encoder_layer,
    resampling.upsample,
    resampling.pad,
)
