"""Our own decompositions, for operators that IREE does not get right and torch cannot help with."""

from .. import attention
from . import formulas, fourier, indexing, layers, resampling, windows

SPELLINGS = (
    attention.of_any_kind,
    formulas.log10,
    formulas.fmod,
    formulas.product_of_bytes,
    formulas.largest,
    formulas.logcumsumexp,
    fourier.stft,
    fourier.rfft,
    fourier.hann_window,
    indexing.split_with_sizes,
    indexing.index_fill,
    indexing.bag_with_padding,
    indexing.embedding_bag,
    indexing.multinomial,
    indexing.masked_scatter,
    indexing.scatter_a_number,
    indexing.as_strided,
    layers.instance_norm,
    layers.frozen_batch_norm,
    layers.multi_head_attention,
    layers.encoder_layer,
    windows.adaptive_max_pool,
    resampling.upsample,
    resampling.pad,
)
