"""The topic `~/last_pictures/compressed`: the policy's last canvas of each episode."""

import cv2
from rclpy.node import Node
from rclpy.time import Time
from sensor_msgs.msg import CompressedImage

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import Tick
from praxis_ros.control.events import Progress
from praxis_ros.inputs import Frame
from praxis_ros.policy.canvas import Canvas

TOPIC = "last_pictures/compressed"


class LastPictures:
    """The stamp is the episode's start, which tells a subscriber whose pictures they are."""

    def __init__(self, node: Node, policy: PolicySettings) -> None:
        self._node, self._views, self._canvas = node, policy.views, Canvas(policy)
        self._publisher = node.create_publisher(CompressedImage, f"~/{TOPIC}", 1)
        self._frames: list[Frame] = []  # the newest complete set

    def update(self, tick: Tick, progress: Progress | None) -> None:
        """Call after the tick's commands have been sent."""
        if len(tick.reading.frames) == len(self._views):
            self._frames = [tick.reading.frames[view] for view in self._views]
        if progress is None or tick.stop is None or tick.stop is not progress.stop:
            return
        if self._frames and self._publisher.get_subscription_count():
            pixels = cv2.cvtColor(self._canvas.compose(self._frames), cv2.COLOR_RGB2BGR)
            jpeg = cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 85))[1].tobytes()
            message = CompressedImage(format="rgb8; jpeg compressed bgr8", data=jpeg)
            message.header.stamp = Time(nanoseconds=progress.start).to_msg()
            self._publisher.publish(message)

    def close(self) -> None:
        self._node.destroy_publisher(self._publisher)
