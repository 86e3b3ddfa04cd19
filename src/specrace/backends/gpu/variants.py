"""The ways of sharing a product among threads, and a device's choice among them. All give the same bits."""

from collections.abc import Mapping
from typing import NamedTuple

from specrace.backends.gpu.runtime import DeviceInfo


class Variant(NamedTuple):
    """kernels/products.cl explains the fields."""

    team_rows: int
    slices: int
    teams: int
    stretch: int
    uses_tensor_cores: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.slices * self.teams

    @property
    def tile_rows(self) -> int:
        return self.team_rows * self.teams

    def runs_on(self, device: DeviceInfo) -> bool:
        return self.threads <= device.max_threads and (device.has_tensor_cores or not self.uses_tensor_cores)


PLAIN = "plain"
# A name ends in the rows of a tile, and then in any slices.
VARIANTS = {
    PLAIN: Variant(1, 1, 1, 1),
    "relay 1x8": Variant(1, 8, 1, 8),
    "relay 4x8": Variant(4, 8, 1, 4),
    "relay 16x2": Variant(4, 2, 4, 4),
    "tile 8": Variant(8, 1, 1, 1),
    "tile 32": Variant(8, 1, 4, 1),
    "tensor relay 8x8": Variant(8, 8, 1, 4, uses_tensor_cores=True),
    "tensor relay 16x4": Variant(8, 4, 2, 4, uses_tensor_cores=True),
    "tensor tile 64": Variant(16, 1, 4, 2, uses_tensor_cores=True),
}


class Tuning(NamedTuple):
    """The kernels that a device uses. Each table names the variant for calls of up to so many rows."""

    quantized: Mapping[int, str]
    floats: Mapping[int, str]
    threads: int  # The size of a work-group in the other kernels.
    has_plain_attention: bool = False  # A work-group takes one head, and all of its segments in turn.

    @classmethod
    def of(cls, variant: str, threads: int = 64) -> "Tuning":
        """Return the tuning that always takes one variant."""
        return cls({1: variant}, {1: variant}, threads, has_plain_attention=variant == PLAIN)

    def variant(self, num_rows: int, *, is_quantized: bool) -> str:
        table = self.quantized if is_quantized else self.floats
        return table[min((rows for rows in table if rows >= num_rows), default=max(table))]
