"""`praxis serve` in a process of its own, and a link to it that a test can delay or cut.

With `python -m`, this is that command around `ChecksumPolicy`.
"""

import argparse
import json
import os
import queue
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from support.replay import ChecksumPolicy

from praxis_ros.server import command

PATIENCE = 60.0  # s; only a failing test waits this long
TOKEN = "0123456789abcdef"


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, bundle, *options, real=False, token="", prefix=(), environment=None):
        module = ["praxis_ros", "serve"] if real else ["support.served"]
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", *module, *map(str, (bundle, "--port", 0, *options))],
            env=os.environ | {"PYTHONPATH": paths, "PRAXIS_TOKEN": token} | (environment or {}),
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = self.process.stdout.readline().split()[2].removesuffix(".")
        self.host, _, port = self.url.partition("://")[2].rpartition(":")
        self.port = int(port)
        if "FAKE_LOAD_GATE" not in (environment or {}):
            assert self.process.stdout.readline() == "Ready.\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def get(self, path, **headers):
        with closing(HTTPConnection(self.host, self.port, timeout=PATIENCE)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    @property
    def status(self):
        time.sleep(0.05)  # polling must stay within the limit on connections
        return json.loads(self.get("/health")[1])["status"]


class Relay:
    """A TCP proxy that delays each direction by `delay` ± `jitter` s, and buffers while `cut`."""

    def __init__(self, server, delay=0.0, jitter=0.0):
        self._target, self._delay, self._jitter = (server.host, server.port), delay, jitter
        self._open = threading.Event()
        self._open.set()
        self.cut, self.mend = self._open.clear, self._open.set
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"ws://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.mend()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                try:
                    upstream = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                for source, sink in ((client, upstream), (upstream, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    buffer = queue.SimpleQueue()
                    threading.Thread(
                        target=self._receive, args=(source, buffer), daemon=True
                    ).start()
                    threading.Thread(target=self._forward, args=(buffer, sink), daemon=True).start()

    def _receive(self, source, buffer):
        rng = random.Random(0)
        with suppress(OSError):
            while data := source.recv(1 << 20):
                buffer.put(
                    (time.monotonic() + self._delay + rng.uniform(-1, 1) * self._jitter, data)
                )
        buffer.put(None)

    def _forward(self, buffer, sink):
        with suppress(OSError):
            while item := buffer.get():
                time.sleep(max(0.0, item[0] - time.monotonic()))
                self._open.wait()
                sink.sendall(item[1])
            self._open.wait()
            sink.shutdown(socket.SHUT_RDWR)


class ServedPolicy(ChecksumPolicy):
    """Its load waits for the file FAKE_LOAD_GATE, if that is set. Two seeds make it fail."""

    NOT_FINITE, CRASHES = 666, 667

    def __init__(self, bundle):
        if gate := os.environ.get("FAKE_LOAD_GATE"):
            until(Path(gate).exists)
        super().__init__(bundle)

    def predict(self):
        time.sleep(float(os.environ.get("FAKE_CHUNK_SECONDS", 0)))
        if self._seed == self.CRASHES:
            raise RuntimeError("an illegal memory access")
        return super().predict() * (float("nan") if self._seed == self.NOT_FINITE else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args(), ServedPolicy))
