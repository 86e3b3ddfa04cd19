from specrace.entrypoints.server.app import make_app as make_app  # MOVED
