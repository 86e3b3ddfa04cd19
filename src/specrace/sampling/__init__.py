"""This package turns logits into a token. It has the settings, the keyed noise, and the processing that joins them."""
