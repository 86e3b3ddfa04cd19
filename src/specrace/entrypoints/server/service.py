from specrace.entrypoints.server.app import ServerConfig as ServerConfig  # MOVED
