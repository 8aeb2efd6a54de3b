"""Compares a hash kernel with the definition of the codes, worked out on the host with no bit counting."""

import torch

from kvhal.hal.errors import HalError, UnavailableError
from kvhal.hal.sparse_kernel import MIDDLE, WORD_BITS, Codes, HashKernel

_ROWS, _GROUPS = 6, 2
_WRITTEN = (4, -1, 0, _ROWS, 5, 2)
_SCORED = ((5, 0, -1, 2, 1), (2, _ROWS, 4, 4, 0))


def self_test(kernel: HashKernel, vectors: int = 32, bits: int = 64, queries: int = 3, seed: int = 0) -> None:
    """Raises `HalError` if a code or a score is wrong, or a row that was not named has changed."""
    noise, device = torch.Generator().manual_seed(seed), kernel.device.torch_device
    # Whole numbers, so that no order of summing changes a sign, and odd halves, so that no level is a tie.
    blocks = torch.randint(-9, 10, (len(_WRITTEN), vectors, bits), generator=noise).float()
    blocks = blocks * torch.randint(1, 4, (len(_WRITTEN), vectors, 1), generator=noise) + blocks[:, :1]
    asked = torch.randint(-7, 9, (_GROUPS, queries, bits), generator=noise) - 0.5
    asked[..., 0] = MIDDLE
    asked *= torch.randint(1, 9, (_GROUPS, queries, 1), generator=noise) / 8
    rows = torch.tensor(_SCORED, dtype=torch.int32)
    try:
        codes = Codes.blank(_ROWS, vectors, bits, device)
        kernel.encode(blocks.to(device), torch.tensor(_WRITTEN, dtype=torch.int32).to(device), codes)
        scores = kernel.score(asked.to(device), rows.to(device), codes).cpu()
    except NotImplementedError as error:
        raise UnavailableError(f"torch lacks an operator here: {str(error).split('. ')[0]}") from error

    stored = torch.zeros(_ROWS, vectors, bits)
    for row, block in zip(_WRITTEN, blocks, strict=True):
        if 0 <= row < _ROWS:
            stored[row] = block
    differences = stored - stored.mean(1, keepdim=True)
    signs = (codes.signs.cpu().transpose(1, 2)[..., None] >> torch.arange(WORD_BITS) & 1).flatten(2)
    scales, means = codes.scales.cpu().float(), codes.means.cpu().float()
    rebuilt = means[:, None] + scales[..., None] * (2 * signs - 1)
    expected = torch.einsum("gqb,gnvb->gqnv", asked, rebuilt[rows % _ROWS]).amax(-1)
    expected.masked_fill_(((rows < 0) | (rows >= _ROWS))[:, None], -torch.inf)
    for what, right in {
        "signs": torch.equal(signs.bool(), differences > 0),
        "scales": torch.allclose(scales, differences.abs().mean(-1), rtol=2**-8, atol=0),
        "means": torch.allclose(means, stored.mean(1), rtol=2**-8, atol=0),
        "scores": torch.allclose(scores, expected, rtol=1e-4, atol=0.02),
    }.items():
        if not right:
            raise HalError(f"it gave wrong {what} for blocks of {vectors} vectors of {bits} elements")
