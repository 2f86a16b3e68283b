"""Two calls into ROS's C libraries, for what rclpy does not pass on."""

import ctypes
from typing import Any, NamedTuple

from rclpy.impl.implementation_singleton import rclpy_implementation

# A symbol is also looked up in the libraries that this one links to.
_LIBRARY = ctypes.CDLL(rclpy_implementation.__file__)
GID_BYTES = 16
NO_SEQUENCE = 2**64 - 1
NOTHING_TO_TAKE = 401  # RCL_RET_SUBSCRIPTION_TAKE_FAILED


class _MessageInfo(ctypes.Structure):
    """`rmw_message_info_t`."""

    _fields_ = (
        ("source_timestamp", ctypes.c_int64),
        ("received_timestamp", ctypes.c_int64),
        ("publication_sequence_number", ctypes.c_uint64),
        ("reception_sequence_number", ctypes.c_uint64),
        ("implementation_identifier", ctypes.c_char_p),
        ("publisher_gid", ctypes.c_uint8 * GID_BYTES),
        ("rest", ctypes.c_uint8 * 64),  # more than any release needs
    )


class _LogLocation(ctypes.Structure):
    """`rcutils_log_location_t`."""

    _fields_ = (("function", ctypes.c_char_p), ("file", ctypes.c_char_p), ("line", ctypes.c_size_t))


class _Allocator(ctypes.Structure):
    """`rcutils_allocator_t`."""

    _fields_ = (("pointers", ctypes.c_void_p * 5),)


class _SerializedMessage(ctypes.Structure):
    """`rcl_serialized_message_t`."""

    _fields_ = (
        ("buffer", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("allocator", _Allocator),
    )


_LIBRARY.rcutils_get_default_allocator.restype = _Allocator


class Taken(NamedTuple):
    received: int  # ns by this computer's system clock; 0 if the middleware does not say
    sent: int  # ns by the publisher's
    sequence: int | None  # the publisher's count
    publisher: bytes
    data: bytes  # serialised; empty if the middleware failed to hand the message over


def take_serialized(subscription: Any) -> Taken | None:
    """The next message. Jazzy's rclpy drops the publisher's identity."""
    message = _SerializedMessage(allocator=_LIBRARY.rcutils_get_default_allocator())
    info = _MessageInfo()
    with subscription.handle:
        pointer = ctypes.c_void_p(subscription.handle.pointer)
        status = _LIBRARY.rcl_take_serialized_message(
            pointer, ctypes.byref(message), ctypes.byref(info), None
        )
    data = b"" if status else ctypes.string_at(message.buffer, message.length)
    _LIBRARY.rcutils_uint8_array_fini(ctypes.byref(message))
    _LIBRARY.rcutils_reset_error()
    if status == NOTHING_TO_TAKE:
        return None
    sequence = info.publication_sequence_number
    return Taken(
        info.received_timestamp,
        info.source_timestamp,
        None if sequence in (0, NO_SEQUENCE) else sequence,
        bytes(info.publisher_gid),
        data,
    )


def log(name: str, severity: int, text: str) -> None:
    """rclpy's logger holds Python's lock while it writes, which would stall every thread."""
    location = ctypes.byref(_LogLocation(b"", b"", 0))
    _LIBRARY.rcutils_log(location, severity, name.encode(), b"%s", text.encode(errors="replace"))
