"""`specrace bench` times plain against speculative decoding."""
