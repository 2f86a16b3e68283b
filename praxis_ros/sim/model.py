"""The cell as MuJoCo's XML, and its robot as a URDF."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from praxis_ros.sim.robots import DARK, WHITE, Capsule, Robot, joint
from praxis_ros.sim.scene import COLOURS, CUBE_SIDE

FINGER_JOINTS = ("fr3_finger_joint1", "fr3_finger_joint2")
FINGER_OPEN = 0.04  # m
TIMESTEP = 1 / 300  # s
CUBE_RGB = ("0.87 0.17 0.16", "0.15 0.7 0.27", "0.15 0.35 0.9")
SPECTATOR = (
    '<camera name="spectator" pos="1.18 -1.1 0.78" fovy="40" '
    'xyaxes="0.88 0.47 0 -0.165 0.31 0.936"/>'
)

# The wrist camera looks past the fingers. The top of its image is away from the robot's base.
HAND = f"""
<body name="hand" euler="0 0 -0.7853981634" gravcomp="1">
  <geom class="solid" pos="0 0 0.036" size="0.026 0.095 0.028" mass="0.7" rgba="{WHITE} 1"/>
  <geom type="box" pos="0.048 0 0.026" size="0.02 0.024 0.012" mass="0.06" rgba="{DARK} 1"/>
  <camera name="wrist" pos="0.06 0 0.04" xyaxes="0 1 0 0.951 0 0.309" fovy="75"/>
  <site name="fingertips" pos="0 0 0.1034"/>
  <body name="finger1" gravcomp="1">
    <joint name="{FINGER_JOINTS[0]}" class="finger" axis="0 1 0"/>
    <geom class="finger" pos="0 0.006 0.088"/>
  </body>
  <body name="finger2" gravcomp="1">
    <joint name="{FINGER_JOINTS[1]}" class="finger" axis="0 -1 0"/>
    <geom class="finger" pos="0 -0.006 0.088"/>
  </body>
</body>
<site name="flange"/>
"""


def cell_xml(robot: Robot) -> str:
    """Positions are ordered: the arm's joints, the two fingers, then the cubes by colour."""
    cubes = "".join(
        f'<body name="{colour}"><freejoint/><geom class="solid" mass="0.06" rgba="{rgb} 1" '
        f'size="{_spaced([CUBE_SIDE / 2] * 3)}"/></body>'
        for colour, rgb in zip(COLOURS, CUBE_RGB, strict=True)
    )
    servos = "".join(
        f'<position joint="{name}" kp="{stiffness}" kv="{damping}" forcerange="-{top} {top}"/>'
        for name, (stiffness, damping, top) in zip(robot.names, robot.servos, strict=True)
    )
    return f"""
<mujoco>
  <compiler angle="radian" eulerseq="XYZ"/>
  <option timestep="{TIMESTEP}" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <default>
    <geom contype="0" conaffinity="0" density="600" solref="0.008 1"/>
    <joint armature="0.15" damping="2"/>
    <default class="solid">
      <geom type="box" contype="1" conaffinity="1"/>
      <default class="finger">
        <geom size="0.011 0.006 0.024" mass="0.03" rgba="{DARK} 1"/>
        <joint type="slide" range="0 {FINGER_OPEN}" armature="1" damping="120"
               solreflimit="0.008 1" solimplimit="0.99 0.999 0.001"/>
      </default>
    </default>
  </default>
  <worldbody>
    <geom name="table" class="solid" type="plane" size="0 0 1"/>
    <geom type="box" pos="-0.02 0 0.012" size="0.11 0.095 0.012" rgba="{DARK} 1"/>
    <camera name="exterior" pos="1.02 0.36 0.56" xyaxes="-0.56 0.83 0 -0.47 -0.32 0.82" fovy="42"/>
    {SPECTATOR}{robot_xml(robot, HAND)}{cubes}
  </worldbody>
  <contact><exclude body1="finger1" body2="finger2"/></contact>
  <equality>
    <joint joint1="{FINGER_JOINTS[0]}" joint2="{FINGER_JOINTS[1]}" solref="0.008 1"/>
  </equality>
  <actuator>
    {servos}<position joint="{FINGER_JOINTS[0]}" kp="2500" forcerange="-24 24"/>
  </actuator>
</mujoco>
"""


def robot_xml(robot: Robot, tool: str) -> str:
    """Its nested bodies, with `tool` in the last."""
    capsules = _capsules_by_link(robot)
    for each in reversed(robot.joints):
        name = f'name="{each.name}"' * bool(robot.servos)  # a kinematic robot may be there twice
        hinge = f'<joint {name} axis="{_spaced(each.axis)}" range="{each.lower} {each.upper}"/>'
        tool = (
            f'<body pos="{_spaced(each.origin[:3])}" euler="{_spaced(each.origin[3:])}" '
            f'gravcomp="1">{hinge * (each.kind != "fixed")}'
            f"{_geoms(capsules.get(each.child, ()))}{tool}</body>"
        )
    return _geoms(robot.capsules[0]) + tool


def _capsules_by_link(robot: Robot) -> dict[str, Sequence[Capsule]]:
    moving = (each.child for each in robot.joints if each.kind != "fixed")
    return dict(zip((robot.joints[0].parent, *moving), robot.capsules, strict=True))


def _geoms(capsules: Iterable[Capsule]) -> str:
    return "".join(
        f'<geom type="capsule" fromto="{ends}" size="{radius}" rgba="{rgb} 1"/>'
        for ends, radius, rgb in capsules
    )


def urdf(robot: Robot) -> str:
    """With the shapes that the cameras see, as `<collision>` elements."""
    shapes = {link: "".join(map(_capsule, all_)) for link, all_ in _capsules_by_link(robot).items()}
    mount = joint("hand_joint", robot.joints[-1].child, "hand", (0, 0, 0, 0, 0, -math.pi / 4))
    joints = [*robot.joints, robot.jaw or mount]
    if robot.jaw is None:
        shapes["hand"] = _collision((0, 0, 0.036), 'box size="0.052 0.19 0.056"')
        shapes["hand"] += _collision((0.048, 0, 0.026), 'box size="0.04 0.048 0.024"')
        for name, side, link in zip(FINGER_JOINTS, (1, -1), ("finger1", "finger2"), strict=True):
            shapes[link] = _collision((0, 0.006 * side, 0.088), 'box size="0.022 0.012 0.048"')
            limits = (0, FINGER_OPEN, 0.2)
            joints.append(joint(name, "hand", link, (0,) * 6, limits, (0, side, 0), "prismatic"))
    links = (joints[0].parent, *(each.child for each in joints))
    elements = [f'<link name="{link}">{shapes.get(link, "")}</link>' for link in links]
    for each in joints:
        limit = f'lower="{each.lower}" upper="{each.upper}" velocity="{each.velocity}"'
        motion = f'<axis xyz="{_spaced(each.axis)}"/><limit {limit} effort="100"/>'
        motion += f'<mimic joint="{FINGER_JOINTS[0]}"/>' * (each.name == FINGER_JOINTS[1])
        elements.append(
            f'<joint name="{each.name}" type="{each.kind}"><parent link="{each.parent}"/>'
            f'<child link="{each.child}"/>{_origin(each.origin[:3], each.origin[3:])}'
            f"{motion * (each.kind != 'fixed')}</joint>"
        )
    return "\n".join(['<robot name="simulated">', *elements, "</robot>"])


def _capsule(capsule: Capsule) -> str:
    """URDF has none, so it is a cylinder between two spheres."""
    ends, radius = np.array(capsule[0].split(), float).reshape(2, 3), capsule[1]
    x, y, z = ends[1] - ends[0]
    cylinder = f'cylinder radius="{radius}" length="{math.hypot(x, y, z)}"'
    rpy = 0, math.atan2(math.hypot(x, y), z), math.atan2(y, x)
    spheres = (_collision(end, f'sphere radius="{radius}"') for end in ends)
    return _collision(ends.mean(axis=0), cylinder, rpy) + "".join(spheres)


def _collision(centre: Iterable[float], shape: str, rpy: Iterable[float] = (0, 0, 0)) -> str:
    return f"<collision>{_origin(centre, rpy)}<geometry><{shape}/></geometry></collision>"


def _origin(xyz: Iterable[float], rpy: Iterable[float]) -> str:
    return f'<origin xyz="{_spaced(xyz)}" rpy="{_spaced(rpy)}"/>'


def _spaced(numbers: Iterable[float]) -> str:
    return " ".join(map(str, numbers))
