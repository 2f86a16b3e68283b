"""`praxis serve` in a process of its own, and a link to it that a test can delay or cut.

With `python -m`, this is that command around `ChecksumPolicy`.
"""

import argparse
import copy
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
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import numpy as np
from support.replay import ChecksumPolicy

from praxis_ros.control import LocalInference, Request
from praxis_ros.rigs import get_rig
from praxis_ros.server import command

PATIENCE = 60.0  # s; only a failing test waits this long
TOKEN = "0123456789abcdef"
DEFAULTS = ("--port", 0, "--max-clients", 3)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def loaded(endpoint):
    endpoint.load(lambda: False)
    return closing(endpoint)


def chunks(inference, rig, count=2, size=(45, 80), seed=3, task=None):
    """Sends random ticks, and yields each chunk."""
    rng = np.random.default_rng(0)
    inference.begin(task, seed)
    ticks = 1
    for chunk in range(count):
        for left in reversed(range(ticks)):
            frames = {view: rng.integers(0, 256, (*size, 3), np.uint8) for view in rig.views}
            state = rig.example_state() + rng.uniform(0, 0.01, len(rig.value_names))
            inference.observe(frames, state, left or None)
        inference.request(Request(1, chunk, 0))
        rows = until(lambda: inference.poll(0)).rows
        ticks = len(rows)
        yield rows.tolist()


def local_chunks(bundle, **options):
    rig = get_rig(bundle.manifest.policy.rig)
    return list(chunks(LocalInference(ChecksumPolicy(bundle)), rig, **options))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_certificate(folder, name):
    """For 127.0.0.1. Returns its file and its key's."""
    words = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=gpu -addext subjectAltName"
    line = f"{words}=IP:127.0.0.1 -out {name}.crt -keyout {name}.key"
    subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.crt", folder / f"{name}.key"


class Server:
    def __init__(self, bundle, *options, real=False, token="", prefix=(), environment=None):
        module = ["praxis_ros", "serve"] if real else ["support.served"]
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", *module, *map(str, (bundle, *DEFAULTS, *options))],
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
        kind = HTTPSConnection if self.url.startswith("wss") else HTTPConnection
        with closing(kind(self.host, self.port, timeout=PATIENCE)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    @property
    def health(self):
        time.sleep(0.02)  # polling must stay within the limit on connections
        return json.loads(self.get("/health")[1])

    @property
    def status(self):
        return self.health["status"]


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

    def fork(self):
        return copy.copy(self)

    def wait(self):
        pass

    def predict(self):
        time.sleep(float(os.environ.get("FAKE_CHUNK_SECONDS", 0)))
        if self._seed == self.CRASHES:
            raise RuntimeError("an illegal memory access")
        return super().predict() * (float("nan") if self._seed == self.NOT_FINITE else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args(), ServedPolicy))
