"""What the policy sees, and markers, while somebody subscribes."""

from concurrent.futures import Future, ThreadPoolExecutor

from rclpy.node import Node

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import RATE_HZ, Tick
from praxis_ros.outputs.markers import MARKERS_TYPE, View, marker_array
from praxis_ros.outputs.messages import IMAGE_TYPE, canvas_message
from praxis_ros.policy.canvas import Canvas
from praxis_ros.ros.interfaces import interface, make
from praxis_ros.settings import Settings

TICKS_A_CANVAS = 3


class LiveView:
    """A thread of normal priority makes the messages. While it is busy, ticks are left out."""

    def __init__(self, node: Node, policy: PolicySettings) -> None:
        self._node, self._views, self._canvas = node, policy.views, Canvas(policy)
        self._images = node.create_publisher(interface(IMAGE_TYPE), "~/canvas/compressed", 1)
        self._markers = node.create_publisher(interface(MARKERS_TYPE), "~/markers", 1)
        self._thread = ThreadPoolExecutor(1, "view")
        self._work: Future[None] | None = None
        self._view, self._ticks = View(), 0
        self._shown: tuple[View | None, int] = None, 0  # and at which tick

    def update(self, tick: Tick, settings: Settings, task: str) -> None:
        self._view, self._ticks = self._view.after(tick, task), self._ticks + 1
        if self._work is not None and not self._work.done():
            return
        shown, shown_at = self._shown  # repeated once a second, for a new subscriber
        is_due = shown is not self._view or self._ticks - shown_at >= RATE_HZ
        if is_due and self._markers.get_subscription_count():
            self._shown = self._view, self._ticks
            self._work = self._thread.submit(self._send_markers, self._view, settings)
        is_due = self._ticks % TICKS_A_CANVAS == 0 and len(tick.reading.frames) == len(self._views)
        if is_due and self._images.get_subscription_count():
            self._work = self._thread.submit(self._send_canvas, tick)

    def close(self) -> None:
        self._thread.shutdown()
        for publisher in (self._images, self._markers):
            self._node.destroy_publisher(publisher)

    def _send_markers(self, view: View, settings: Settings) -> None:
        self._markers.publish(marker_array(view, settings, make))

    def _send_canvas(self, tick: Tick) -> None:
        canvas = self._canvas.compose([tick.reading.frames[view] for view in self._views])
        self._images.publish(canvas_message(canvas, tick.time, make))
