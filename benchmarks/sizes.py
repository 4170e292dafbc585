"""The Llamas to measure."""

from typing import NamedTuple


class Size(NamedTuple):
    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    key_value: int  # width of the key and value projections

    @property
    def table(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def blocks(self) -> int:
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.key_value + 3 * self.mlp)

    @property
    def total(self) -> int:
        return 2 * self.table + self.blocks

    @property
    def adapter(self) -> int:
        """Elements of a LoRA of rank 1 on all linear layers."""
        return self.layers * (9 * self.hidden + 2 * self.key_value + 3 * self.mlp)


SIZES = {
    "toy": Size(512, 64, 128, 2, 64),
    "13M": Size(10000, 320, 832, 6, 320),
    "134M": Size(32000, 768, 2048, 12, 768),
    "1.3B": Size(32000, 2048, 5504, 24, 2048),
}
