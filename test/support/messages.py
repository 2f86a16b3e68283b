"""Stand-ins with the fields of ROS messages, for code that never imports ROS."""

from types import SimpleNamespace as Message

import numpy as np

from praxis_ros.rigs import pose as maths


def make(type_name, **fields):
    return Message(**fields)


def header(stamp, frame=""):
    sec, nanosec = divmod(stamp, 10**9)
    return Message(stamp=Message(sec=sec, nanosec=nanosec), frame_id=frame)


def image(stamp, pixels, encoding="rgb8", padding=0):
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1).view(np.uint8)
    if padding:
        rows = np.pad(rows, ((0, 0), (0, padding)), constant_values=7)
    return Message(
        header=header(stamp),
        height=height,
        width=width,
        encoding=encoding,
        is_bigendian=0,
        step=rows.shape[1],
        data=rows.tobytes(),
    )


def compressed(stamp, data, format_name):
    return Message(header=header(stamp), format=format_name, data=bytes(data))


def joints(stamp, positions):
    return Message(
        header=header(stamp), name=list(positions), position=list(positions.values()), effort=[]
    )


def wrench(stamp, force):
    vector = make("", **dict(zip("xyz", map(float, force), strict=True)))
    return make("", header=header(stamp), wrench=make("", force=vector))


def _parts(values):
    quaternion = maths.matrix_to_quaternion(maths.rpy_to_matrix(values[3:])).tolist()
    return (
        Message(**dict(zip("xyz", values[:3], strict=True))),
        Message(**dict(zip("xyzw", quaternion, strict=True))),
    )


def pose(stamp, values, frame=""):
    position, orientation = _parts(values)
    body = Message(position=position, orientation=orientation)
    return Message(header=header(stamp, frame), pose=body)


def transform(stamp, parent, child, values):
    translation, rotation = _parts(values)
    body = Message(translation=translation, rotation=rotation)
    link = Message(header=header(stamp, parent), child_frame_id=child, transform=body)
    return Message(transforms=[link])
