"""The server. A request for text goes through these modules in turn:

    http_server -> middleware -> app -> service -> dialects -> pool -> preparation -> worker -> dialects -> streaming

`catalog` says which models are offered, and `pool` keeps those loaded that fit. `worker` is the one thread that steps
their engines. All else runs in the event loop, or briefly in its thread pool.
"""
