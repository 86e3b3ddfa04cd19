"""A web page cannot use a server that has no key."""

import json

import pytest
from support.serving import serving

from specrace.entrypoints.cli.app import run

BODY = {"prompt": "a", "max_tokens": 1}


def outcome(server, path="/v1/completions", body=BODY, **headers):
    status, text, _ = server.call(path, body, headers)
    return json.loads(text)["error"]["message"] if status == 403 else status


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:8000", "127.0.0.1:1", "127.0.0.2", "[::1]:8000"])
def test_the_names_of_this_machine_are_served(server, host):
    assert outcome(server, Host=host) == outcome(server, Host=host, Origin=f"http://{host}") == 200


@pytest.mark.parametrize(
    "host",
    ["page.example", "page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "0.0.0.0", "[", ""],
)
def test_a_foreign_host_is_refused_on_every_route(server, host):
    assert "--allow-host" in outcome(server, Host=host, Origin=f"http://{host}")
    for path in "/", "/health", "/v1/models", "/metrics", "/nothing":
        assert "--allow-host" in outcome(server, path, None, Host=host)


@pytest.mark.parametrize("origin", ["https://page.example", "null", "file://", "http://localhost.page.example"])
def test_a_foreign_origin_is_refused(server, origin):
    assert "--allow-origin" in outcome(server, Origin=origin)


def test_the_flags_allow_just_what_they_name(flags):
    with serving(*flags, "--allow-host=Proxy.example:443", "--allow-origin=https://app.example") as server:
        assert outcome(server, Host="proxy.example", Origin="https://proxy.example") == 200
        assert outcome(server, Origin="https://proxy.example") == outcome(server, Origin="https://app.example") == 200
        assert "--allow-host" in outcome(server, Host="app.example")
        assert "--allow-origin" in outcome(server, Origin="http://app.example")


@pytest.mark.parametrize("flag", ["--api-key=unused", "--allow-host=*"])
def test_a_key_or_a_star_lets_any_host_through(flags, flag):
    with serving(*flags, flag) as server:
        assert outcome(server, Host="proxy.example", Origin="https://proxy.example") == 200


def test_a_websocket_is_declined_in_the_way_that_makes_codex_use_http(server):
    assert outcome(server, "/v1/responses", None, Connection="Upgrade", Upgrade="websocket") == 426


def test_a_malformed_host_is_reported_before_any_model_loads(capsys):
    assert run(["serve", "--model", "./missing", "--allow-host=["]) == 1
    assert "--allow-host is '['" in capsys.readouterr().err
