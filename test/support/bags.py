"""Writes messages, and whole episodes, as bags in the forms that people have."""

import hashlib
from pathlib import Path

import cv2
import numpy as np
from rosbags import rosbag1
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from support.episode import droid_record, droid_ticks

from praxis_ros.bags.bag import typestore

START_NS = 1_700_000_000 * 10**9
FR3_JOINTS = [f"fr3_joint{number}" for number in range(1, 8)] + ["fr3_finger_joint1"]


def build(type_name, **fields):
    return typestore().types[type_name](**fields)


def header(time_ns, frame=""):
    stamp = build("builtin_interfaces/msg/Time", sec=time_ns // 10**9, nanosec=time_ns % 10**9)
    return build("std_msgs/msg/Header", stamp=stamp, frame_id=frame)


def text(data):
    return build("std_msgs/msg/String", data=data)


def image(rgb, time_ns, encoding="rgb8", padding=0):
    """`encoding` may also be "png" or "jpeg", which give a CompressedImage."""
    if encoding in ("png", "jpeg"):
        return build(
            "sensor_msgs/msg/CompressedImage",
            header=header(time_ns, "camera"),
            format=f"rgb8; {encoding} compressed bgr8",
            data=cv2.imencode(f".{encoding}", rgb[..., ::-1])[1].ravel(),
        )
    conversion = {"bgr8": cv2.COLOR_RGB2BGR, "bgra8": cv2.COLOR_RGB2BGRA}.get(encoding)
    pixels = rgb if conversion is None else cv2.cvtColor(rgb, conversion)
    rows = np.pad(pixels.reshape(len(rgb), -1), ((0, 0), (0, padding)), constant_values=171)
    return build(
        "sensor_msgs/msg/Image",
        header=header(time_ns, "camera"),
        height=rgb.shape[0],
        width=rgb.shape[1],
        encoding=encoding,
        is_bigendian=0,
        step=rows.shape[1],
        data=rows.ravel(),
    )


def joint_state(names, positions, time_ns):
    return build(
        "sensor_msgs/msg/JointState",
        header=header(time_ns),
        name=list(names),
        position=np.array(positions, np.float64),
        velocity=np.zeros(0),
        effort=np.zeros(0),
    )


def write_bag(path, messages, storage="mcap", compression="none"):
    """`messages` gives (ns, topic, message). `compression`: none, file, message or storage."""
    writer = Writer(path, version=9, storage_plugin=StoragePlugin[storage.upper()])
    writer.set_compression(CompressionMode[compression.upper()], CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for time_ns, topic, message in messages:
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=typestore())
            writer.write(connections[topic], time_ns, typestore().serialize_cdr(message, kind))
    return Path(path)


def write_ros1_bag(path, messages, compression=None):
    """`compression`: BZ2 or LZ4."""
    writer, connections = rosbag1.Writer(path), {}
    if compression:
        writer.set_compression(writer.CompressionFormat[compression])
    with writer:
        for time_ns, topic, message in messages:
            kind = message.__msgtype__
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=typestore())
            data = typestore().cdr_to_ros1(typestore().serialize_cdr(message, kind), kind)
            writer.write(connections[topic], time_ns, data)
    return Path(path)


def fingerprint(folder):
    """Changes if any file in the folder is added, removed, touched or edited."""
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).hexdigest())
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


def episode_messages(ticks, *, encoding="rgb8", padding=0, shuffle=False, hz=15):
    """`ticks` gives (frames by view, seven joints, gripper closure), on the default topics."""
    order = np.random.default_rng(0)
    for number, (frames, joints, closure) in enumerate(ticks):
        time_ns = START_NS + number * 10**9 // hz
        for view, frame in frames.items():
            yield time_ns, f"/{view}/image_raw", image(frame, time_ns, encoding, padding)
        positions = dict(zip(FR3_JOINTS, [*joints, 0.04 * (1 - closure)], strict=True))
        names = order.permutation([*positions, "head_pan"]).tolist() if shuffle else FR3_JOINTS
        state = joint_state(names, [positions.get(name, 9.0) for name in names], time_ns)
        yield time_ns, "/joint_states", state


def droid_rows(data_dir, count=None):
    """The real episode, for `episode_messages`."""
    record = droid_record(data_dir)
    return [
        (tick.frames, joints, float(np.ravel(closure)[0]))
        for tick, joints, closure in zip(
            droid_ticks(data_dir)[:count],
            record["observation.state.joint_position"],
            record["observation.state.gripper_position"],
            strict=False,
        )
    ]


def made_up_rows(count, size=(18, 32)):
    """Noise for frames and a slowly swaying arm, for `episode_messages`."""
    random = np.random.default_rng(0)
    rest = np.array([0.0, -0.3, 0.0, -2.2, 0.0, 1.9, 0.0])
    for number in range(count):
        frames = {v: random.integers(0, 256, (*size, 3), np.uint8) for v in ("exterior", "wrist")}
        yield frames, rest + 0.1 * np.sin(number / 30 + np.arange(7)), 0.25
