"""Keeping PyTorch's attention away from cuDNN during our calls.

On H100 and later GPUs, PyTorch may prefer cuDNN for `scaled_dot_product_attention`. cuDNN builds a plan for each new
shape, which takes longer than a whole forward pass, and in decoding nearly every call has a new number of keys. The
other kernels need no plan.
"""

import threading

import torch


class _WithoutCudnnAttention:
    """The switch is for the whole process, so the first call to begin turns it off, and the last to end restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_calls = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._num_calls:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                # A caller who has turned off the kernel of last resort has chosen among the others, and may need cuDNN.
                if torch.backends.cuda.math_sdp_enabled():
                    torch.backends.cuda.enable_cudnn_sdp(False)
            self._num_calls += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._num_calls -= 1
            if not self._num_calls:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


without_cudnn_attention = _WithoutCudnnAttention()
