"""More routes."""

from specrace.entrypoints.server.service import Route, Service


def routes(service: Service) -> list[Route]:
    return []
