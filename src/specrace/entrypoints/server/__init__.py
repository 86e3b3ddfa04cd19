"""The server. A request for text goes through these modules in turn:

    http_server -> middleware -> app -> protocol -> dialects -> preparation -> worker -> dialects -> streaming

`worker` is the one thread that steps the engine. All else runs in the event loop, or briefly in its thread pool.
"""
