"""The context length that YaRN gives a model (Peng et al. 2023)."""

from collections.abc import Mapping


def yarn_context_length(max_positions: int, rope: object) -> int:
    """Return `factor` times the original length if the RoPE settings ask for YaRN, and never less than `max_positions`.

    Qwen's model cards turn YaRN on by adding `rope_scaling` alone, and leave `max_position_embeddings` as it was.
    """
    if not isinstance(rope, Mapping) or rope.get("rope_type", rope.get("type")) != "yarn":
        return max_positions
    original = rope.get("original_max_position_embeddings") or max_positions
    return max(max_positions, int(original * (rope.get("factor") or 1)))
