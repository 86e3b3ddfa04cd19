from specrace.speculation.drafters.corpus import list_files as list_files  # MOVED
from specrace.speculation.drafters.corpus import read_blocks as read_blocks  # MOVED
