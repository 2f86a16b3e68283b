"""The cell as MuJoCo's XML. The arm has the FR3's joints and limits, and capsules for a body."""

from collections.abc import Iterable

from praxis_ros.rigs import kinematics
from praxis_ros.sim.scene import COLOURS, CUBE_SIDE

ARM_JOINTS = tuple(f"fr3_joint{number}" for number in range(1, 8))
FINGER_JOINTS = ("fr3_finger_joint1", "fr3_finger_joint2")
FINGER_OPEN = 0.04  # m
TIMESTEP = 1 / 300  # s

# For each joint: stiffness (N m/rad), damping (N m s/rad) and the FR3's largest torque (N m).
SERVOS = ((700, 60, 87),) * 4 + ((150, 12, 12),) * 3
CUBE_RGB = ("0.87 0.17 0.16", "0.15 0.7 0.27", "0.15 0.35 0.9")
WHITE, DARK = "0.97 0.97 0.98", "0.2 0.21 0.24"
# For links 0 to 7, in their own frames: each capsule's two ends, its radius and its colour.
CAPSULES = (
    (("0 0 0.07 0 0 0.1", 0.075, WHITE),),
    (
        ("0 0 -0.175 0 0 -0.165", 0.063, DARK),
        ("0 0 -0.14 0 0 -0.06", 0.06, WHITE),
        ("0 -0.04 0 0 0.04 0", 0.064, WHITE),
    ),
    (("0 -0.05 0 0 -0.16 0", 0.058, WHITE),),
    (("0 0 -0.135 0 0 -0.125", 0.059, DARK), ("0 0 -0.1 0.0825 0 0", 0.056, WHITE)),
    (("0 0 -0.035 0 0 0.035", 0.06, WHITE), ("-0.02 0.02 0 -0.0825 0.1 0", 0.055, WHITE)),
    (("0 0 -0.265 0 0 -0.255", 0.056, DARK), ("0 0 -0.23 0 0.02 -0.03", 0.048, WHITE)),
    (("0 0 -0.03 0 0 0.02", 0.05, WHITE), ("0.02 0 0 0.088 0 0", 0.044, WHITE)),
    (("0 0 -0.02 0 0 0.045", 0.045, WHITE), ("0 0 0.07 0 0 0.08", 0.04, DARK)),
)

# The wrist camera looks past the fingers. The top of its image is away from the robot's base.
HAND = f"""
<body name="hand" pos="0 0 0.107" euler="0 0 -0.7853981634" gravcomp="1">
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
<site name="flange" pos="0 0 0.107"/>
"""


def cell_xml() -> str:
    """Positions are ordered: the arm's joints, the two fingers, then the cubes by colour."""
    cubes = "".join(
        f'<body name="{colour}"><freejoint/><geom class="solid" mass="0.06" rgba="{rgb} 1" '
        f'size="{_spaced([CUBE_SIDE / 2] * 3)}"/></body>'
        for colour, rgb in zip(COLOURS, CUBE_RGB, strict=True)
    )
    servos = "".join(
        f'<position joint="{name}" kp="{stiffness}" kv="{damping}" forcerange="-{top} {top}"/>'
        for name, (stiffness, damping, top) in zip(ARM_JOINTS, SERVOS, strict=True)
    )
    return f"""
<mujoco>
  <compiler angle="radian"/>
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
    <camera name="spectator" pos="1.18 -1.1 0.78" xyaxes="0.88 0.47 0 -0.165 0.31 0.936" fovy="40"/>
    {_capsules(0)}{_arm()}{cubes}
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


def _arm() -> str:
    joints, inner = kinematics.builtin("fr3").joints, HAND
    for link, name in reversed(list(enumerate(ARM_JOINTS, 1))):
        joint = joints[name]
        inner = (
            f'<body pos="{_spaced(joint.origin[:3])}" euler="{_spaced(joint.origin[3:])}" '
            f'gravcomp="1"><joint name="{name}" range="{joint.lower} {joint.upper}"/>'
            f"{_capsules(link)}{inner}</body>"
        )
    return inner


def _capsules(link: int) -> str:
    return "".join(
        f'<geom type="capsule" fromto="{ends}" size="{radius}" rgba="{rgb} 1"/>'
        for ends, radius, rgb in CAPSULES[link]
    )


def _spaced(numbers: Iterable[float]) -> str:
    return " ".join(map(str, numbers))
