from specrace.backends.loader import load_configs as load_configs  # MOVED
