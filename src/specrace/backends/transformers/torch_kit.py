from specrace.backends.transformers.head_ops import TorchHeadOps

TorchKit = TorchHeadOps  # MOVED
