"""The back end on our own CPU kernels, whose logits do not depend on what else is in the call."""
