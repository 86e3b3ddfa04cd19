"""Starts a local Ray as `specrace batch --ray` does, and runs on it each command that arrives on stdin.

Ray may query cloud metadata addresses when it starts, so this runs only where there is no network.
"""

import json
import os
import socket
import subprocess
import sys

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must start only where there is no network"

    import ray

    from specrace.entrypoints.batch.on_ray import connected

    with connected():
        env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        assert env["RAY_USAGE_STATS_ENABLED"] == "0"
        for line in sys.stdin:
            folder, arguments = json.loads(line)
            command = [sys.executable, "-m", "specrace", *arguments]
            done = subprocess.run(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240
            )
            print(json.dumps([done.returncode, done.stdout, done.stderr]), file=sys.__stdout__, flush=True)
