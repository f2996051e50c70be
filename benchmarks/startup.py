"""How long the commands take to start."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from tests.chaos.servers import lasting_port
from tests.support.processes import BIN

# They run from bytecode, as they do once installed.
OPTIONS = {"env": {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}, "stdout": subprocess.DEVNULL}


def help_seconds():
    began = time.perf_counter()
    subprocess.run([BIN / "accel", "--help"], check=True, **OPTIONS)
    return time.perf_counter() - began


def serve_seconds():
    """From an empty directory to the first answer."""
    port, opener = lasting_port(), build_opener(ProxyHandler({}))
    with tempfile.TemporaryDirectory() as state:
        command = [BIN / "accel", "serve", f"--state-dir={state}", f"--port={port}"]
        began = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **OPTIONS) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/healthcheck"):
                        return time.perf_counter() - began
                    time.sleep(0.02)
                raise AssertionError(f"accel serve ended with {server.returncode}")
            finally:
                server.terminate()
