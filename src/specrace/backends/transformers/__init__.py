"""The back end on transformers and PyTorch: any causal language model, on any device."""
