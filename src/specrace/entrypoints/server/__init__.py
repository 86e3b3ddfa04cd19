"""The OpenAI-compatible server. A request goes through these modules in turn:

    http_server -> middleware -> routes -> protocol -> preparation -> worker -> replies -> streaming

`worker` is the one thread that steps the engine. All else runs in the event loop, or briefly in its thread pool.
"""
