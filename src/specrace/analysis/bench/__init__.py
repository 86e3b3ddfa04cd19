"""`specrace bench` times speculative methods against plain decoding."""
