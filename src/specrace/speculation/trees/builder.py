from specrace.speculation.tree import DraftCall as DraftCall  # MOVED
from specrace.speculation.tree import Peek as Peek  # MOVED
from specrace.speculation.tree import Shape as Shape  # MOVED
