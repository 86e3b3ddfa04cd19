"""From logits to a token: the settings, the keyed noise, and the processing that joins them."""
