"""What a model's shape and a token budget decide: the size of the codes, and what each layer does."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from kvhal.hal.sparse_kernel import WORD_BITS, Codes

MOST_CODE_SHARE = 0.07
_RECENT_TOKENS = 128
_LAYERS_FOR_EACH_DENSE = 30


class Role(Enum):
    DENSE = "dense"
    CHOOSES = "chooses"
    REUSES = "reuses"


@dataclass(frozen=True)
class Shape:
    """One rank's part of a model, but with all of its layers. Under MLA the latent is the one KV head."""

    layers: int
    kv_heads: int
    key_size: int
    block_tokens: int
    token_bytes: int
    """The KV of one token, head and layer."""

    @property
    def bits(self) -> int:
        return -(-self.key_size // WORD_BITS) * WORD_BITS

    @property
    def code_share(self) -> float:
        """The size of one layer's codes, as a share of its KV memory."""
        return Codes.row_bytes(self.block_tokens, self.bits) / (self.block_tokens * self.token_bytes)


@dataclass(frozen=True)
class Policy:
    shape: Shape
    budget_blocks: int
    """How many blocks a head reads: the first, the recent ones and the chosen."""
    recent_blocks: int
    roles: tuple[Role, ...]

    @classmethod
    def of(cls, shape: Shape, budget_tokens: int) -> "Policy":
        budget_blocks = max(4, -(-budget_tokens // shape.block_tokens))
        recent_blocks = max(2, min(_RECENT_TOKENS // shape.block_tokens, budget_blocks // 4))
        return cls(shape, budget_blocks, recent_blocks, _roles(shape))

    @property
    def budget_tokens(self) -> int:
        return self.budget_blocks * self.shape.block_tokens

    @property
    def code_share(self) -> float:
        return self.shape.code_share * self.roles.count(Role.CHOOSES) / len(self.roles)

    def roles_of(self, layers: Sequence[int]) -> dict[int, Role]:
        """The roles in a pipeline stage, whose first sparse layer has no earlier choice to reuse."""
        roles = {layer: self.roles[layer] for layer in sorted(layers)}
        if sparse := [layer for layer, role in roles.items() if role is not Role.DENSE]:
            roles[sparse[0]] = Role.CHOOSES
        return roles


def _roles(shape: Shape) -> tuple[Role, ...]:
    """The first layers attend almost evenly, so they stay dense.

    A reused choice misses much of what lies far back, so layers reuse one only until the codes fit.
    """
    dense = max(1, round(shape.layers / _LAYERS_FOR_EACH_DENSE))
    roles = [Role.DENSE] * dense + [Role.CHOOSES] * (shape.layers - dense)
    for layer in reversed(range(dense + 1, shape.layers, 2)):
        if shape.code_share * roles.count(Role.CHOOSES) >= MOST_CODE_SHARE * shape.layers:
            roles[layer] = Role.REUSES
    return tuple(roles)
