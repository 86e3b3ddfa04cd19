MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")  # MOVED
