"""What `praxis serve` adds to the reaction over loopback, and what its link carries.

    python benchmarks/serving.py BUNDLE [--data DROID_EPISODES] [--chunks N]

This process loads the bundle once. It plays an episode itself, in real time, and then serves the
same policy to a client in another process. Both start from frames at the cameras' size, which the
client scales down on its CPU, and then from frames at the tiles' size.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from export_tools.verify.episodes import open_episode
from praxis_ros import Policy
from praxis_ros.bundle.folder import Bundle
from praxis_ros.control import RATE_HZ, Request
from praxis_ros.control.scheduler import CHUNK_ROWS
from praxis_ros.inference.remote import Remote
from praxis_ros.policy.playback import time_reactions
from praxis_ros.server.host import PolicyHost
from praxis_ros.server.listener import Listener

JPEG_QUALITY = 90


class RemotePlayer:
    """A `Remote` behind the calls that `time_reactions` makes."""

    def __init__(self, remote):
        self._remote, self.ticks = remote, 0

    def reset(self, seed):
        self._remote.begin(None, seed)

    def observe(self, frames, state):
        self._tick = (frames, np.asarray(state, np.float64))
        self.ticks += 1

    def work_ahead(self, ticks_left):
        self._remote.observe(*self._tick, ticks_left)

    def predict(self):
        self._remote.observe(*self._tick, None)
        self._remote.request(Request(1, self.ticks, 0))
        while (result := self._remote.poll(0)) is None:
            time.sleep(0.0002)
        return result.rows


def episode_for(policy, data, as_tiles):
    episode = open_episode(policy, data)
    return replace(episode, size=(policy.tile_height, policy.tile_width)) if as_tiles else episode


def play_remotely(url, quality, data, as_tiles, chunks):
    with closing(Remote(url, 60.0, quality)) as remote:
        remote.load(lambda: False)
        player = RemotePlayer(remote)
        episode = episode_for(remote.description.policy, data, as_tiles)
        reactions, rows = time_reactions(player, episode, chunks, RATE_HZ)
        return reactions, rows, remote.sent_bytes / player.ticks * RATE_HZ / 1e6


def show(label, reactions, more=""):
    """The first chunk is a cold start."""
    warm = reactions[1:]
    spread = f"{min(warm):.1f} to {max(warm):.1f}; cold {reactions[0]:.1f}"
    print(f"{label:18} {statistics.median(warm):6.1f} ms ({spread}){more}", flush=True)


async def main(arguments):
    data, chunks = arguments.data, arguments.chunks + 1
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        closing(PolicyHost(Bundle.open(arguments.bundle), Policy, 1, 1.0)) as host,
    ):
        client.submit(int)  # starts it meanwhile
        await host.load()
        async with await Listener(host, "", 60.0).listen("127.0.0.1", 0, None) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            for source, qualities in (("cameras", (0, JPEG_QUALITY)), ("tiles", (0,))):
                episode = episode_for(host.description.policy, data, source == "tiles")
                slot = host.admit(CHUNK_ROWS)
                job = (time_reactions, slot.policy, episode, chunks, RATE_HZ)
                times, local = await host.run(slot, *job)
                host.release(slot)
                show(f"{source}, local", times)
                for quality in qualities:
                    job = (play_remotely, url, quality, data, source == "tiles", chunks)
                    times, rows, rate = await asyncio.wrap_future(client.submit(*job))
                    bits = "the same" if all(map(np.array_equal, rows, local)) else "other"
                    label = f"{source}, {f'JPEG {quality}' if quality else 'lossless'}"
                    show(label, times, f", {rate:.2f} MB/s, {bits} bits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--chunks", type=int, default=6, help="Warm chunks in each pass.")
    asyncio.run(main(parser.parse_args()))
