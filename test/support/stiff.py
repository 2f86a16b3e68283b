"""A cell whose arms play the splines that they are sent, as a stiff joint controller does."""

from types import SimpleNamespace

import numpy as np
from support import messages
from support.cell import Cell

from praxis_ros.motion import spline
from praxis_ros.rigs import kinematics
from praxis_ros.settings import make_settings

H = np.pi / 2
# Each joint's origin in its parent (x, y, z, roll, pitch, yaw), the flange's, and a bent posture.
UR5E = (
    [
        *((0, 0, 0.1625, 0, 0, 0), (0, 0, 0, H, 0, 0), (-0.425, 0, 0, 0, 0, 0)),
        *((-0.3922, 0, 0.1333, 0, 0, 0), (0, -0.0997, 0, H, 0, 0), (0, 0.0996, 0, -H, 0, 0)),
    ],
    (0, 0, 0, 0, 0, 0),
    np.array([2.9, -1.6, 1.7, -1.67, -H, 0.0]),
)
_FR3 = [joint.origin for joint in kinematics.builtin("fr3").joints.values()]
SEVEN = (_FR3[:7], _FR3[7], np.array([0.0, -0.1, 0.0, -2.2, 0.0, 2.1, 0.8]))


def _link(number, end, solid):
    """A solid one is a tube, from its own origin to that of the next."""
    x, y, z = end[:3]
    if not solid or not (length := np.linalg.norm([x, y, z])):
        return f'<link name="l{number}"/>'
    angles = f"0 {np.arccos(z / length)} {np.arctan2(y, x)}"
    return (
        f'<link name="l{number}"><collision><origin xyz="{x / 2} {y / 2} {z / 2}" rpy="{angles}"/>'
        f'<geometry><cylinder radius="0.035" length="{length}"/></geometry></collision></link>'
    )


def urdf_of(arm, limit=6.28, velocity=3.14, solid=False):
    origins, flange, _ = arm
    links = "".join(_link(n, end, solid) for n, end in enumerate([*origins, flange, (0, 0, 0)]))
    joints = "".join(
        f'<joint name="j{n}" type="{kind}"><parent link="l{n}"/>'
        f'<child link="l{n + 1}"/><axis xyz="0 0 1"/>'
        f'<origin xyz="{x} {y} {z}" rpy="{roll} {pitch} {yaw}"/>'
        f'<limit lower="{-limit}" upper="{limit}" velocity="{velocity}" effort="1"/></joint>'
        for n, (x, y, z, roll, pitch, yaw) in enumerate([*origins, flange])
        for kind in ["revolute" if n < len(origins) else "fixed"]
    )
    return f'<robot name="arm">{links}{joints}</robot>'


def stiff_values(arm=UR5E):
    count = len(arm[0])
    return {
        "arm.joints": [f"j{n}" for n in range(count)],
        "arm.base_frame": "l0",
        "arm.tool_frame": f"l{count + 1}",
        "arm.pose.source": "description",
        "arm.command.type": "joint_trajectory",
        "arm.workspace_min": [-1.5, -1.5, -0.5],
        "arm.workspace_max": [1.5, 1.5, 1.5],
    }


class StiffCell(Cell):
    def __init__(self, values=None, arm=UR5E, latency=0.1, **limits):
        super().__init__(make_settings(stiff_values(arm) | (values or {})), latency)
        self.urdf, self.joints, self.closure = urdf_of(arm, **limits), arm[2].copy(), 0.0
        settings = self.settings.arms["arm"]
        self.chain = kinematics.parse_urdf(self.urdf).chain("l0", settings.tool_frame)
        self.policy.home = np.append(self.chain.pose(self.joints), 0)
        self.path = [self.joints]  # ten samples a tick
        self._points, self._played = None, 0
        self.share = 1.0  # of its gap that the arm closes in a tenth of a tick; 0: it is blocked
        self.inputs.receive("/robot_description", SimpleNamespace(data=self.urdf), self.now)

    def sense(self):
        sent = {
            topic: each for topic, each in super().sense().items() if topic in self.inputs.topics
        }
        noisy = self.joints + 1e-9 * (self._frames % 2)
        positions = dict(zip(self.settings.arms["arm"].joints, noisy, strict=True))
        positions["fr3_finger_joint1"] = 0.04 * (1 - self.closure)
        return sent | {"/joint_states": messages.joints(self.now, positions)}

    def tick(self, deliveries=None):
        tick = super().tick(deliveries)
        if tick.setpoint is not None and self.follows and not self.settings.dry_run:
            self._points, self._played = tick.setpoint.joints[0], 0
            self.closure = tick.setpoint.row[6]
        self.coast()
        return tick

    def coast(self):
        """A tick of the controller's own, with or without the node."""
        for part in np.linspace(0.1, 1, 10):
            if self._points is not None and self.follows:
                wanted = spline.sample(self._points, self._played + part)[0]
                self.joints = self.share * wanted + (1 - self.share) * self.joints
            self.path.append(self.joints)
        self._played += 1

    def play(self, offsets):
        """The policy answers each request with these offsets from the observed state."""
        self.policy.predict = lambda: self.policy.state + np.asarray(offsets)

    def flanges(self):
        return self.chain.transform(np.array(self.path))
