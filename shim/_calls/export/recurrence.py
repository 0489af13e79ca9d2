"""Give the final states of a decomposed LSTM the shape that they have in eager."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

States = tuple[Tensor, Tensor]  # the hidden state and the cell


def one_layer(
    layer: Callable[..., tuple[Tensor, States]],
    x: Tensor,
    first: States,
    *args: object,
    **kwargs: object,
) -> tuple[Tensor, States]:
    """Run one layer. Torch squeezes the batch of its states, in place of the axis that it added."""
    output, (hidden, cell) = layer(x, first, *args, **kwargs)
    return output, (hidden.reshape(first[0].shape), cell.reshape(first[1].shape))
