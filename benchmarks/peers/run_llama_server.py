"""Any llama-server as a contestant, greedy: run_llama_server.py PATH/llama-server -m MODEL.gguf [ITS OTHER FLAGS ...]

It works with llama.cpp and with forks such as ik_llama.cpp. The server listens only on this machine's loopback address.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress

from protocol import Stopwatch, serve

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_ready(server: "subprocess.Popen[bytes]", port: int) -> None:
    while server.poll() is None:
        with suppress(ConnectionError), closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.2)
    sys.exit(f"{server.args!r} has stopped; run it by hand to see why")


def main(program: str, *flags: str) -> None:
    port, threads = free_port(), str(len(os.sched_getaffinity(0)))

    def generate(prompt: list[int], max_tokens: int, stopwatch: Stopwatch) -> None:
        request = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "top_k": 1}
        with closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.request("POST", "/completion", json.dumps(request | {"cache_prompt": False, "stream": True}))
            response = connection.getresponse()
            if response.status != 200:
                sys.exit(f"{program} answered {response.status}: {response.read().decode()}")
            num_ticks = 0
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    # A token that ends within a character has no event, so the last event gives the true count.
                    stopwatch.tick(event["timings"]["predicted_n"] - num_ticks if event["stop"] else 1)
                    num_ticks += 1

    command = [program, "--host", HOST, "--port", str(port), "--threads", threads, "--parallel", "1", *flags]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        try:
            wait_until_ready(run, port)
            serve(generate)
        finally:
            run.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
