"""The canvas and the markers over DDS, in recordings, and in the shipped layouts."""

import json
import re

import cv2
import numpy as np
import yaml
from std_msgs.msg import String
from support.built import ROOT
from support.manifests import policy_settings
from support.ros_graph import PATIENT, nanoseconds
from support.stiff import StiffCell, stiff_values

from praxis_ros.bags import Bag
from praxis_ros.inputs.images import decode_image
from praxis_ros.outputs.markers import MARKERS_TYPE
from praxis_ros.outputs.messages import IMAGE_TYPE
from praxis_ros.policy.canvas import Canvas
from praxis_ros.ros.state import LATCHED

LOW, HIGH, BOX = [-0.1, -0.5, 0.05], [0.9, 0.6, 0.8], [0.6, -0.5, 0.0, 0.8, -0.4, 0.3]
LIMITS = {"arm.workspace_min": LOW, "arm.workspace_max": HIGH, "arm.table_height": 0.0}
LIMITS |= {"arm.boxes": BOX, "arm.box_names": ["bin"], "arm.allowed_contacts": ["l0 table"]}


def xyz(vector):
    return np.array([vector.x, vector.y, vector.z])


def by_name(array):
    return {marker.ns: marker for marker in array.markers[1:]}


def corners(marker):
    return xyz(marker.pose.position) + np.outer((-0.5, 0.5), xyz(marker.scale))


def layout_topics():
    """The types that the layouts' displays need, by topic."""
    displays = yaml.safe_load((ROOT / "config/praxis.rviz").read_text())["Visualization Manager"]
    types = {"MarkerArray": MARKERS_TYPE, "Image": IMAGE_TYPE, "RobotModel": "std_msgs/msg/String"}
    rviz = {
        each[key]["Value"]: types[each["Class"].split("/")[1]]
        for each in displays["Displays"]
        for key in each
        if key.endswith("Topic")
    }
    panels = json.loads((ROOT / "config/foxglove.json").read_text())["configById"]
    foxglove = {
        topic: {"3D": MARKERS_TYPE, "Image": IMAGE_TYPE}[name.split("!")[0]]
        for name, panel in panels.items()
        for topic in re.findall(r'"/([^"]+)"', json.dumps(panel))
    }
    assert len(foxglove) == 2 and foxglove.items() <= rviz.items()
    return rviz, foxglove


def test_the_markers_show_the_limits_the_plan_and_the_stop_live_and_recorded(graph):
    path = graph.folder / "run.mcap"
    graph.launch(stiff_values() | LIMITS | {"record": str(path)})
    graph.cell = cell = StiffCell(PATIENT | LIMITS, solid=True)
    graph.publish("robot_description", "std_msgs/msg/String", String(data=cell.urdf), LATCHED)
    arrays = graph.listen("praxis/markers", MARKERS_TYPE)
    graph.drive()
    graph.status("guard", inputs_good="true")
    graph.until(lambda: arrays)
    shown = by_name(arrays[-1])
    assert {marker.header.frame_id for marker in shown.values()} == {"l0"}
    edges = np.array([*map(xyz, shown["arm/workspace"].points)])
    assert len(edges) == 24 and [*edges.min(0), *edges.max(0)] == LOW + HIGH
    np.testing.assert_allclose(corners(shown["arm/boxes/bin"]).ravel(), BOX, atol=1e-12)
    assert corners(shown["arm/table"])[1, 2] == 0 and "arm/path" not in shown

    graph.call("start")
    graph.until(lambda: any("arm/path" in by_name(array) for array in arrays))
    shown = next(by_name(array) for array in arrays if "arm/path" in by_name(array))
    assert graph.state()["task"] in shown["state"].text
    flange, tips = xyz(shown["arm/path"].points[-1]), shown["arm/gripper"].points[::3]
    np.testing.assert_allclose(xyz(shown["arm/arm"].points[-1]), flange, atol=1e-3)
    assert np.isclose(np.linalg.norm(np.mean([*map(xyz, tips)], axis=0) - flange), 0.112)

    graph.call("stop")
    graph.until(lambda: "stopped\nrequested" in by_name(arrays[-1])["state"].text)
    assert "arm/path" not in by_name(arrays[-1])
    rviz, foxglove = layout_topics()
    types = dict(graph.node.get_topic_names_and_types())
    assert all(types[f"{graph.namespace}/{topic}"] == [name] for topic, name in rviz.items())
    graph.finish()
    bag = Bag(path)
    assert all(bag.topics[f"/{topic}"].type == name for topic, name in foxglove.items())
    recorded = [by_name(each.value) for each in bag.messages(["/praxis/markers"])]
    planned = next(each for each in recorded if "arm/path" in each)
    assert planned.keys() == shown.keys() and "requested" in recorded[-1]["state"].text
    np.testing.assert_allclose(corners(planned["arm/boxes/bin"]).ravel(), BOX, atol=1e-12)


def test_the_canvas_is_the_policys_also_at_rest(graph):
    graph.launch()
    images, frames = graph.listen("praxis/canvas/compressed", IMAGE_TYPE), {}

    def remember(messages):
        views = [messages[f"/{view}/image_raw"] for view in ("exterior", "wrist")]
        frames[graph.cell.now] = [*map(decode_image, views)]
        return messages

    graph.alter = remember
    graph.drive(hz=5)
    graph.until(lambda: len(images) > 3)
    canvas = Canvas(policy_settings("droid"))
    for image in images[:4]:
        pixels = cv2.imdecode(np.array(image.data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
        before = [
            each for time, each in [*frames.items()] if time <= nanoseconds(image.header.stamp)
        ]
        assert any(np.array_equal(pixels, canvas.compose(each)) for each in before)
