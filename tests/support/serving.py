"""A real server process on loopback."""

import contextlib
import functools
import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE_S = 60  # Only a hang takes this long.
JSON = {"Content-Type": "application/json"}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def events_in(text):
    """Return the parsed events of a stream, which must have its proper end."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path = process, log_path
        found = eventually(lambda: re.search(r"at http://127.0.0.1:(\d+)/v1\n", self.log) or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port, self._headers = int(found[1]), {"Authorization": f"Bearer {key}"}
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.root = self.url.removesuffix("/v1")
        # With strict validation, a client checks each response against its types.
        self._settings = {"api_key": key, "max_retries": 0, "timeout": PATIENCE_S, "_strict_response_validation": True}
        self.client = openai.OpenAI(base_url=self.url, **self._settings)

    @functools.cached_property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.root, **self._settings)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def notices(self):
        """The lines of the log after the three at the start, apart from those that each request gets."""
        return [line for line in self.log.splitlines()[3:] if not re.match(r"\d{4}-\d\d-\d\d ", line)]

    def send(self, path, body=None, headers=None, method=None):
        """Send a request, and return the connection without reading the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("POST" if data else "GET"), path, data, JSON | self._headers | (headers or {}))
        return connection

    def connect(self, data=b""):
        """Return a bare socket that has sent these bytes."""
        client = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_S)
        client.sendall(data)
        return client

    def post(self, path, body):
        """Return the parsed response to a request that must succeed."""
        status, text, _ = self.call(path, body)
        assert status == 200, text
        return events_in(text) if body.get("stream") else json.loads(text)

    def error(self, path, body, status=400):
        """Return the error object for a request that must fail."""
        given, text, _ = self.call(path, body)
        assert given == status, text
        return json.loads(text)["error"]

    def call(self, *args, **kwargs):
        with contextlib.closing(self.send(*args, **kwargs)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.call("/metrics")[1]) for each in family.samples
        )
        return sum(
            each.value for each in samples if each.name == f"specrace_{name}" and labels.items() <= each.labels.items()
        )


@contextlib.contextmanager
def serving(*flags, name="m", key="unused", env=None, max_descriptors=None):
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        command = [sys.executable, "-m", "specrace", "serve", "--port=0", *map(str, flags)]
        command += [f"--served-model-name={name}"] if name else []
        if max_descriptors is not None:
            command = ["sh", "-c", f'ulimit -n {max_descriptors} && exec "$@"', "sh", *command]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
            process.wait()
