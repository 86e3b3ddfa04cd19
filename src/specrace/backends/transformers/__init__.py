"""The back end on transformers and PyTorch, which runs any causal language model on any device.

`torch_loader` loads the model, `probe` chooses the fastest `ModelRunner` that is right for it, and `torch_backend` puts
the back-end contract on top of that runner.
"""
