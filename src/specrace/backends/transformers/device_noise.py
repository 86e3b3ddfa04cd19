"""The noise of a race in torch operations, so that it is made on the device that holds the logits.

It follows csrc/kernels/sampling.h. The random bits are the same; the floats differ by the rounding of the device's
logarithm. Only int64 and float32 are used, since MPS has no float64 and torch has little arithmetic for uint32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORD = 2**32 - 1
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


class DeviceNoise:
    """Makes Gumbel noise. The function `compiled` is applied to the parts that are worth fusing.

    As a single graph, Threefry's 20 rounds take a minute to compile. So four rounds are compiled, and run five times.
    """

    def __init__(self, upload: Callable[[NDArray[np.int64]], Tensor], compiled: Callable[[Any], Any]) -> None:
        self._upload = upload
        self._four_rounds: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = compiled(_four_rounds)
        self._gumbel_from_bits: Callable[[Tensor, Tensor], Tensor] = compiled(gumbel_from_bits)

    def gumbel(self, key: int, positions: Sequence[int], num_tokens: int) -> Tensor:
        """Return the noise as [position, token]."""
        y = self._upload(np.array(positions, np.int64))[:, None].expand(-1, num_tokens)
        x = torch.arange(num_tokens, device=y.device).expand_as(y)
        return self._gumbel_from_bits(*self.threefry(key, x, y))

    def threefry(self, key: int, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Run Threefry-2x32 with 20 rounds (Salmon et al. 2011). Each word lies in an int64, so nothing overflows."""
        low, high = key & _WORD, key >> 32
        keys = [low, high, low ^ high ^ 0x1BD11BDA]
        schedule = [[*_ROTATIONS[(n - 1) % 2], keys[n % 3], keys[(n + 1) % 3] + n] for n in range(1, 6)]
        x, y = (x + low) & _WORD, (y + high) & _WORD
        for constants in self._upload(np.array(schedule, np.int64)):
            x, y = self._four_rounds(x, y, constants)
        return x, y


def _four_rounds(x: Tensor, y: Tensor, constants: Tensor) -> tuple[Tensor, Tensor]:
    *rotations, x_key, y_key = constants.unbind()
    for rotation in rotations:
        x = x + y  # x is never rotated, so its carries can wait until the end.
        shifted = y << rotation
        y = ((shifted | shifted >> 32) ^ x) & _WORD
    return (x + x_key) & _WORD, (y + y_key) & _WORD


def gumbel_from_bits(x: Tensor, y: Tensor) -> Tensor:
    """Return Gumbel noise, which is minus the log of an exponential with rate 1.

    The top bit of x picks a half of the distribution, and 62 more bits give the distance to that half's end. So the
    small exponentials, which win races, are as finely spaced as floats near zero.
    """
    fraction = ((y >> 1).float() + 0.5) * 2**-31
    distance = ((x & 0x7FFFFFFF).float() + fraction) * 2**-32
    return -torch.log(-torch.where(x >= 2**31, torch.log(distance), torch.log1p(-distance)))
