"""The small members of known model families.

A family is recognised by its config rather than its name, so that fine-tunes and local copies find their sibling too.
The tokenizers are compared afterwards.
"""

from typing import NamedTuple


class _Sibling(NamedTuple):
    model_type: str
    vocab_sizes: tuple[int, ...]
    num_weights: float
    base: str
    chat: str


_SIBLINGS = [
    _Sibling("llama", (49152,), 135e6, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    _Sibling("llama", (128256,), 1.24e9, "meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-1B-Instruct"),
    _Sibling("qwen2", (151936, 152064), 494e6, "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B-Instruct"),
    _Sibling("qwen3", (151936,), 596e6, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    _Sibling("qwen3_moe", (151936,), 596e6, "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
    _Sibling("gemma3_text", (262144, 262208), 268e6, "google/gemma-3-270m", "google/gemma-3-270m-it"),
    _Sibling("gpt2", (50257,), 82e6, "distilbert/distilgpt2", "distilbert/distilgpt2"),
]
_MIN_SIZE_RATIO = 2.5  # a draft any closer to its target in size costs more than it saves


def small_sibling(model_type: str, vocab_size: int, num_weights: int, *, chats: bool) -> str | None:
    for sibling in _SIBLINGS:
        is_family = model_type == sibling.model_type and vocab_size in sibling.vocab_sizes
        if is_family and num_weights >= _MIN_SIZE_RATIO * sibling.num_weights:
            return sibling.chat if chats else sibling.base
    return None
