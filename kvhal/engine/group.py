"""An engine's KV tensors, reduced once to pages of opaque bytes."""

from collections.abc import Iterable, Sequence

import torch

from kvhal.engine.slots import SlotMapping, Slots
from kvhal.errors import SetupError
from kvhal.hal import Pages, PageTable


class Group:
    """Layers that share one block table.

    Each tensor has its blocks along `block_axis`, with any shape and strides; a block covers
    `block_tokens` tokens. To resume at some position the engine needs every token before it or, with
    `window_tokens`, only that many: a sliding window, or 1 for a recurrent state kept in the last block.
    With `window_aligned` it needs only those since the last multiple of `window_tokens`.
    `token_axis`, where the layout has one, lets single tokens be read and written.
    """

    def __init__(
        self,
        tensors: Iterable[torch.Tensor],
        block_tokens: int,
        *,
        block_axis: int = 0,
        window_tokens: int | None = None,
        token_axis: int | None = None,
        window_aligned: bool = False,
    ) -> None:
        for name, count in (("block_tokens", block_tokens), ("window_tokens", window_tokens)):
            if not (isinstance(count, int) and count > 0) and (name, count) != ("window_tokens", None):
                raise SetupError(f"{name} is {count!r}; give a whole number of tokens from 1")
        self.block_tokens = block_tokens
        self.window_tokens = window_tokens
        self.window_aligned = bool(window_aligned)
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
        self._slots = None if token_axis is None else Slots(layers, block_tokens, block_axis, token_axis)

    def read_slots(self, slot_mapping: SlotMapping) -> list[torch.Tensor]:
        """A copy from each tensor, with a row for each slot and then its other axes. `SKIP` gives zeros."""
        return self._by_token().read(slot_mapping)

    def write_slots(self, slot_mapping: SlotMapping, values: Sequence[torch.Tensor]) -> None:
        """The reverse of `read_slots`. Rows at `SKIP` are left out. If it raises, nothing was written."""
        self._by_token().write(slot_mapping, values)

    def _by_token(self) -> Slots:
        if self._slots is None:
            raise SetupError("this group is known only by its blocks; give token_axis when you make it")
        return self._slots


def _describe(tensor: torch.Tensor, block_axis: int) -> list[object]:
    """The dtype, then a block's axes as [number, size], the outermost in memory first."""
    axes = [axis for axis in range(tensor.dim()) if axis != block_axis and tensor.shape[axis] > 1]
    axes.sort(key=tensor.stride, reverse=True)
    return [_dtype_name(tensor), *([axis - (axis > block_axis), tensor.shape[axis]] for axis in axes)]


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
