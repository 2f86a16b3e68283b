"""Forward kinematics and joint limits of a robot model.

model = read_urdf(path)                       # or parse_urdf(text), or builtin("fr3")
chain = model.chain("fr3_link0", "fr3_link8")
pose = chain.pose(positions)                  # in the order of chain.joint_names
"""

from praxis_ros.rigs.kinematics.franka import BUILTIN_MODELS, builtin
from praxis_ros.rigs.kinematics.model import Chain, Joint, JointLimits, RobotModel
from praxis_ros.rigs.kinematics.urdf import parse_urdf, read_urdf

__all__ = [
    "BUILTIN_MODELS",
    "Chain",
    "Joint",
    "JointLimits",
    "RobotModel",
    "builtin",
    "parse_urdf",
    "read_urdf",
]
