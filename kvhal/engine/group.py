"""An engine's KV tensors, reduced once to pages of opaque bytes."""

from collections.abc import Iterable

import torch

from kvhal.errors import SetupError
from kvhal.hal import Pages, PageTable


class Group:
    """Layers that share one block table.

    Each tensor has its blocks along `block_axis`, with any shape and strides; a block covers
    `block_tokens` tokens. To resume at some position the engine needs every token before it or, with
    `window_tokens`, only that many: a sliding window, or 1 for a recurrent state kept in the last block.
    """

    def __init__(
        self,
        tensors: Iterable[torch.Tensor],
        block_tokens: int,
        *,
        block_axis: int = 0,
        window_tokens: int | None = None,
    ) -> None:
        for name, count in (("block_tokens", block_tokens), ("window_tokens", window_tokens)):
            if not (isinstance(count, int) and count > 0) and (name, count) != ("window_tokens", None):
                raise SetupError(f"{name} is {count!r}; give a whole number of tokens from 1")
        self.block_tokens = block_tokens
        self.window_tokens = window_tokens
        layers = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        if strangers := [type(layer).__name__ for layer in layers if not isinstance(layer, torch.Tensor)]:
            raise SetupError(f"a group holds a {strangers[0]}; give a flat list of tensors")
        try:
            self.table = PageTable(pages for layer in layers for pages in Pages.of(layer, block_axis))
        except ValueError as error:
            raise SetupError(f"this KV layout cannot be copied: {error}") from None
        self.layout: dict[str, object] = {
            "tensors": [_describe(layer, block_axis) for layer in layers],
            "pages": [pages.block_bytes for pages in self.table.pages],
            "block_tokens": block_tokens,
            "window_tokens": window_tokens,
        }
        """What gives a record's bytes their meaning. Padding and the number of blocks do not."""
        self.dtypes = sorted({_dtype_name(layer) for layer in layers})


def _describe(tensor: torch.Tensor, block_axis: int) -> list[object]:
    """The dtype, then a block's axes as [number, size], the outermost in memory first."""
    axes = [axis for axis in range(tensor.dim()) if axis != block_axis and tensor.shape[axis] > 1]
    axes.sort(key=tensor.stride, reverse=True)
    return [_dtype_name(tensor), *([axis - (axis > block_axis), tensor.shape[axis]] for axis in axes)]


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
