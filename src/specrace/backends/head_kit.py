from specrace.backends.head_ops import PANEL_SIZE as PANEL_SIZE  # MOVED
from specrace.backends.head_ops import HeadOps

HeadKit = HeadOps  # MOVED
