"""The robots that a checkpoint can drive. A new rig is one file here and one entry in `RIGS`."""

from praxis_ros.errors import PraxisError
from praxis_ros.rigs.droid import DROID
from praxis_ros.rigs.rig import Arm, Rig
from praxis_ros.rigs.so101 import SO101
from praxis_ros.rigs.yam import YAM

__all__ = ["RIGS", "Arm", "Rig", "get_rig"]

RIGS: dict[str, Rig] = {rig.name: rig for rig in (DROID, YAM, SO101)}


def get_rig(name: str) -> Rig:
    if name not in RIGS:
        raise PraxisError(f"there is no rig named {name!r}. Choose one of: {', '.join(RIGS)}.")
    return RIGS[name]
