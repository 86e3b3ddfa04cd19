from specrace.entrypoints.server.middleware import Access as Access, host_name as host_name  # noqa: I001  # MOVED
