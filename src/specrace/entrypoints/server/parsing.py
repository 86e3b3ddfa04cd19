from specrace.entrypoints.server.protocol import parse_body as parse_body  # MOVED
