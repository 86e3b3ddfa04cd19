"""The noise of a race in torch operations, so that it is made on the device that holds the logits.

It follows csrc/kernels/vocabulary.h. The random bits are the same; the floats differ by the rounding of the device's
logarithm. Only int64 and float32 are used, since MPS has no float64 and torch has little arithmetic for uint32.
"""

import torch
from torch import Tensor

_WORD = 2**32 - 1
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def key_words(key: int) -> list[int]:
    """Threefry's key schedule: the two halves of a 64-bit key, and their parity word."""
    low, high = key & _WORD, key >> 32
    return [low, high, low ^ high ^ 0x1BD11BDA]


def threefry(keys: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011). Each 32-bit word lies in an int64, where nothing overflows."""
    x, y = x + keys[0], (y + keys[1]) & _WORD
    for step in range(20):
        rotation = _ROTATIONS[step % 8]
        x = x + y  # x is never rotated, so its carries can wait until the end
        y = ((y << rotation | y >> (32 - rotation)) ^ x) & _WORD
        if step % 4 == 3:
            injection = step // 4 + 1
            x = x + keys[injection % 3]
            y = (y + (keys[(injection + 1) % 3] + injection)) & _WORD
    return x & _WORD, y


def gumbel_from_bits(x: Tensor, y: Tensor) -> Tensor:
    """Minus the log of an exponential with rate 1.

    The top bit of x picks a half of the distribution, and 62 more bits give the distance to that half's end. So the
    small exponentials, which win races, are as finely spaced as floats near zero.
    """
    fraction = ((y >> 1).float() + 0.5) * 2**-31
    distance = ((x & 0x7FFFFFFF).float() + fraction) * 2**-32
    return -torch.log(-torch.where(x >= 2**31, torch.log(distance), torch.log1p(-distance)))


def gumbel(keys: Tensor, positions: Tensor, num_tokens: int) -> Tensor:
    """The noise as [position, token]. `keys` holds the `key_words`."""
    tokens = torch.arange(num_tokens, device=keys.device)
    return gumbel_from_bits(*threefry(keys, tokens[None, :], positions[:, None]))
