"""KV addressed by token: slot `s` is token `s % block_tokens` of block `s // block_tokens`."""

from collections.abc import Sequence

import torch

from kvhal.errors import SetupError
from kvhal.hal import SKIP

SlotMapping = Sequence[int] | torch.Tensor
# Not every device can index every dtype, such as fp8, but each can index the integers of its width.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Slots:
    def __init__(
        self, layers: Sequence[torch.Tensor], block_tokens: int, block_axis: int, token_axis: int
    ) -> None:
        for layer in layers:
            named = isinstance(token_axis, int) and 0 <= token_axis < layer.dim() and token_axis != block_axis
            if not named or layer.shape[token_axis] != block_tokens:
                raise SetupError(
                    f"token_axis is {token_axis!r}, but a tensor of shape {tuple(layer.shape)} does not have "
                    f"a block's {block_tokens} tokens there; name that axis, or leave token_axis out"
                )
        self._layers = [layer.movedim((block_axis, token_axis), (0, 1)) for layer in layers]
        self._block_tokens = block_tokens
        self._count = min(len(layer) for layer in self._layers) * block_tokens

    def read(self, slot_mapping: SlotMapping) -> list[torch.Tensor]:
        slots = self._checked(slot_mapping)
        rows, places = self._locate(slots)
        results = []
        for layer in self._layers:
            raw = _raw(layer)
            result = raw.new_zeros((len(slots), *raw.shape[2:]))
            result[rows] = raw[places]
            results.append(result.view(layer.dtype))
        return results

    def write(self, slot_mapping: SlotMapping, values: Sequence[torch.Tensor]) -> None:
        slots = self._checked(slot_mapping)
        used = slots[slots != SKIP].sort().values
        if len(twice := used[1:][used[1:] == used[:-1]]):
            raise ValueError(
                f"slot {int(twice[0])} is in the mapping twice; give each token a slot of its own"
            )
        if len(values) != len(self._layers):
            raise ValueError(f"there are {len(values)} values for {len(self._layers)} tensors; give one each")
        for index, (layer, value) in enumerate(zip(self._layers, values, strict=True)):
            wanted = (layer.dtype, (len(slots), *layer.shape[2:]))
            given = (value.dtype, tuple(value.shape)) if isinstance(value, torch.Tensor) else type(value)
            if given != wanted:
                raise ValueError(
                    f"value {index} is {given}; give a tensor of {wanted}, as read_slots returns"
                )
        rows, places = self._locate(slots)
        for layer, value in zip(self._layers, values, strict=True):
            _raw(layer)[places] = _raw(value).to(layer.device)[rows]

    def _checked(self, slot_mapping: SlotMapping) -> torch.Tensor:
        try:
            slots = torch.as_tensor(slot_mapping, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            slots = torch.tensor(0.0)
        if slots.dim() != 1 or (len(slots) and slots.dtype not in (torch.int32, torch.int64)):
            raise ValueError("a slot mapping is a flat list or tensor of whole numbers, one for each token")
        slots = slots.long()
        if len(bad := slots[(slots < SKIP) | (slots >= self._count)]):
            raise ValueError(
                f"there is no slot {int(bad[0])}; give slots from 0 to {self._count - 1}, or SKIP"
            )
        return slots

    def _locate(self, slots: torch.Tensor) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """The rows that are not skipped, then their blocks and their places in those, on the device."""
        rows = (slots != SKIP).nonzero().flatten()
        indices = torch.stack([rows, slots[rows] // self._block_tokens, slots[rows] % self._block_tokens])
        rows, blocks, offsets = indices.to(self._layers[0].device)
        return rows, (blocks, offsets)


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))
