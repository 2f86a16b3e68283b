"""Writes messages, and whole episodes, as bags in the forms that people have."""

import hashlib
from pathlib import Path

import cv2
import numpy as np
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer

from praxis_ros.replay.bags.bag import typestore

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
    """`messages` gives (time in ns, topic, message). `compression`: none, file or message."""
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


def fingerprint(folder):
    """Changes if any file in the folder is added, removed, touched or edited."""
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).hexdigest())
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
