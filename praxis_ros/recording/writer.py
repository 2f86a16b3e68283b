"""Writes a run as a ROS 2 bag in MCAP files."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mcap.writer
import msgspec

from praxis_ros.bags.bag import typestore
from praxis_ros.control.clock import SteadyClock
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, Inputs, resolve_at_root
from praxis_ros.outputs import MessageBuilder
from praxis_ros.outputs.markers import View, marker_array
from praxis_ros.outputs.messages import canvas_message
from praxis_ros.recording import journal
from praxis_ros.rigs.kinematics import Chain
from praxis_ros.settings import Settings
from praxis_ros.settings.changes import changed

Chains = Sequence[Chain | None]  # by arm; a joint-space arm has a path in 3D only with one

# Upper bounds of what MCAP adds to the payloads, in bytes.
MESSAGE_OVERHEAD = 64
CHUNK_OVERHEAD = 512  # its header and its entries in the summary
CLOSING_RESERVE = 64 * 1024  # schemas and channels, which are written twice, and the footer


class FullError(Exception):
    """One more tick would take the files over their limit."""


def make_message(type_name: str, /, **fields: Any) -> Any:
    return typestore().types[type_name](**fields)


def configured_chains(settings: Settings) -> Chains:
    """The chains that the settings alone define. A recording's URDF may be missing here."""
    try:
        return [arm.chain for arm in Inputs(settings).arms]
    except PraxisError:
        return [None] * len(settings.arms)


class RunWriter:
    """The journal, the canvas if there is one, and the messages that the node publishes."""

    def __init__(
        self,
        path: Path,
        run: journal.Run,
        settings: Settings,
        *,
        resolve: Callable[[str], str] = resolve_at_root,
        limit_bytes: float = float("inf"),
    ) -> None:
        self._run: journal.Run | None = run  # until it is written, at the first tick's time
        self._resolve, self._limit = resolve, limit_bytes
        self._settings, self._builder = settings, MessageBuilder(settings, make_message)
        self._urdfs: tuple[str, ...] = ()
        self._clock, self._view = SteadyClock(), View()
        self._compression = mcap.writer.CompressionType["NONE" if run.has_frames else "ZSTD"]
        self._closed_bytes = 0  # in earlier files
        self._open(path)

    def continue_in(self, path: Path) -> None:
        self._closed_bytes = self.size
        self.close()
        self._open(path)

    def _open(self, path: Path) -> None:
        self._channels: dict[str, int] = {}
        self._chunks = 0
        self._unflushed = 0  # bytes
        self._file = path.open("xb")
        self._mcap = mcap.writer.Writer(self._file, chunk_size=2**40, compression=self._compression)
        try:
            self._mcap.start(profile="ros2", library="praxis_ros")
            self._file.flush()
        except OSError:  # a full disk: an empty file would block the next attempt
            path.unlink()
            with contextlib.suppress(OSError):
                self._file.close()
            raise

    @property
    def size(self) -> int:
        return self._closed_bytes + self.file_size

    @property
    def file_size(self) -> int:
        """An upper bound of the open file's size if it were closed now."""
        pending = self._unflushed + (self._chunks + 1) * CHUNK_OVERHEAD + CLOSING_RESERVE
        return self._file.tell() + pending

    def write(self, entry: journal.Entry, chains: Chains, canvas: Frame | None = None) -> None:
        """Write all of a tick's messages, or none."""
        tick = entry.tick
        messages = [] if self._run is None else [(journal.RUN_TOPIC, _text(self._run))]
        if canvas is not None:
            messages.append((journal.CANVAS_TOPIC, canvas_message(canvas, tick.time, make_message)))
        stored, urdfs = entry, tick.reading.urdfs
        if urdfs and urdfs == self._urdfs:  # stored only when they change
            reading = dataclasses.replace(tick.reading, urdfs=())
            stored = msgspec.structs.replace(entry, tick=dataclasses.replace(tick, reading=reading))
        messages.append((journal.TICK_TOPIC, _text(stored)))
        outgoing = self._builder.commands(tick)
        if tick.changes:  # only while stopped, so the old builder has just sent its last zero
            self._settings = changed(self._settings, tick.changes)
            self._builder = MessageBuilder(self._settings, make_message)
        view, self._view = self._view, self._view.after(tick, entry.task or self._view.task)
        if view is not self._view:
            markers = marker_array(self._view, self._settings, make_message)
            messages.append((journal.MARKERS_TOPIC, markers))
        if tick.plan is not None:
            outgoing += self._builder.plan(tick.time, tick.plan, chains)
        for item in outgoing:
            messages.append((journal.RECORDED_PREFIX + self._resolve(item.topic), item.message))

        payloads = [typestore().serialize_cdr(item, item.__msgtype__) for _, item in messages]
        size = sum(len(payload) + MESSAGE_OVERHEAD for payload in payloads)
        if self.size + size > self._limit:
            raise FullError
        time = self._clock(tick.time)
        for (topic, message), payload in zip(messages, payloads, strict=True):
            channel = self._channel(topic, message.__msgtype__)
            self._mcap.add_message(channel, time, bytes(payload), time)
        self._run, self._urdfs = None, urdfs
        self._unflushed += size
        if self._unflushed > 1 << 20:
            self.flush()

    def flush(self) -> None:
        """After this, everything written so far survives if the process is killed."""
        if self._unflushed:
            self._mcap.flush()  # type: ignore[no-untyped-call]
            self._chunks, self._unflushed = self._chunks + 1, 0

    def close(self) -> None:
        if not self._file.closed:  # it is, if a further file could not be created
            with self._file:
                self._mcap.finish()  # type: ignore[no-untyped-call]

    def _channel(self, topic: str, type_name: str) -> int:
        if topic not in self._channels:
            definition = typestore().generate_msgdef(type_name, ros_version=2)[0]
            schema = self._mcap.register_schema(type_name, "ros2msg", definition.encode())
            metadata = {"offered_qos_profiles": ""}
            self._channels[topic] = self._mcap.register_channel(topic, "cdr", schema, metadata)
        return self._channels[topic]


def _text(record: journal.Run | journal.Entry) -> Any:
    return make_message("std_msgs/msg/String", data=journal.encode(record))
