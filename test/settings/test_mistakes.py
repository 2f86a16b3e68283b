"""A mistaken setting refuses a real arm's start, and is a warning everywhere else."""

from functools import partial

import numpy as np
import pytest
from support.manifests import policy_settings

from praxis_ros.control.setup import setup_blockers
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.rigs import get_rig
from praxis_ros.settings import make_settings, shipped
from praxis_ros.settings.files import read_values
from praxis_ros.settings.parameters import parameters_for
from praxis_ros.settings.rules import settings_warnings
from praxis_ros.settings.shipped import shipped_config

SO101, YAM = (read_values(shipped_config(f"{rig}.yaml")) for rig in ("so101", "yam"))
TCP, NONE = [0, 0, 0.1034, 0, 0, -0.785398], [0] * 6
UR = {"arm.pose.source": "tf", "arm.joints": ["wrist_2_joint", "wrist_3_joint"]}
ROBOTIQ = {
    "arm.gripper.joint": "robotiq_85_left_knuckle_joint",
    "arm.gripper.open": 0.0,
    "arm.gripper.closed": 0.7929,
}
URDF, TOPIC = {"arm.pose.source": "description"}, {"arm.pose.source": "topic"}


def refusals(values, joint_limits=None):
    found = setup_blockers(make_settings(values), joint_limits, stand_in=False, has_config=True)
    return [stop.message for stop in found]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"arm.workspace_max": [90, 80, 110]}, "centimetres"),
        ({"arm.workspace_min": [-2] * 3, "arm.workspace_max": [2] * 3}, "out of reach"),
        (ROBOTIQ, "default floor suits a Franka Hand"),
        (ROBOTIQ | {"arm.table_height": 0.0}, "finger_length suits a Franka Hand"),
        ({"arm.table_height": -5}, "centimetres"),
        (URDF | {"arm.boxes": [300, 400, 0, 700, 600, 500]}, "box1 is 500 m"),
        ({"arm.home": [45, 0, 40, 3.14, 0, 0]}, "centimetres"),
        ({"arm.posture": [0, -20, 0, -120, 0, 110, 45]}, "degrees"),
        (UR | {"arm.tool_frame": "flange"}, "x along the tool"),
        ({"arm.home": [0.4, 0, 0.4, 180, 0, 0]}, "degrees"),
        (SO101 | {"arm.command.max_joint_acceleration": 90}, "degrees"),
        ({"arm.gripper.open": 40}, "another unit"),
        ({"arm.gripper.open": 0.08}, "another unit"),
        ({"arm.gripper.open": 0, "arm.gripper.closed": 0.04}, "inverted"),
        (SO101 | {"arm.gripper.open": -0.148, "arm.gripper.closed": 0.634}, "inverted"),
        (SO101 | {"arm.gripper.open": 42.1, "arm.gripper.closed": 1.4}, "another unit"),
        (YAM | {"left_arm.gripper.open": 0, "left_arm.gripper.closed": -0.04695}, "inverted"),
        (SO101 | {"arm.joint_offsets": [0, 4.5, -3, 0, 0]}, "degrees"),
        (URDF | {"arm.tool_frame": "fr3_hand_tcp"}, "for the flange"),
        (URDF | {"arm.tool_frame": "panda_hand"}, "for the flange"),
        (URDF | {"arm.tool_frame": "link_tcp"}, "for the flange"),
        (YAM | {"right_arm.pose.offset": NONE}, "for the grasp site"),
        ({"arm.pose.offset": TCP}, "flange already"),
        (URDF | {"arm.pose.offset": TCP}, "flange already"),
        (YAM | {"left_arm.tool_frame": "grasp_site"}, "grasp site already"),
        ({"arm.command.offset": [0, 0, 0.2068, 0, 0, -1.5708]}, "twice"),
        (TOPIC | {"arm.pose.offset": [0, 0, -0.1034, 0, 0, 0.7854]}, "backwards"),
        (YAM | {"left_arm.base_offset": NONE, "right_arm.base_offset": NONE}, "one spot"),
        (YAM | {"left_arm.base_offset": [0.3, -0.9, 0.311, 0, 0, 0]}, "to the right"),
        (YAM | {"right_arm.joint_topics": ["/left/joint_states"]}, "same arm"),
    ],
)
def test_a_mistake_is_refused_only_for_a_real_arm(values, words):
    (refusal,) = refusals(values)
    assert words in refusal
    for excuse in ({"dry_run": True}, {"simulated_robot": True}, {"guard.check_config": False}):
        assert not refusals(values | excuse)
        (warning,) = settings_warnings(make_settings(values | excuse))
        assert warning.startswith(refusal)


@pytest.mark.parametrize(
    "values",
    [
        ROBOTIQ | {"arm.workspace_min": [-0.2, -0.8, -0.1]},  # mounted above its table
        ROBOTIQ | {"arm.table_height": 0.0, "arm.finger_length": 0.174},
        URDF | {"arm.tool_frame": "fr3_hand_tcp", "arm.pose.offset": TCP},
        TOPIC | {"arm.pose.offset": TCP, "arm.command.offset": TCP},
        SO101 | {"arm.gripper.open": 1.745, "arm.joint_offsets": [0.1, 0, -0.2, 0, 1.57]},
        SO101 | {"arm.workspace_min": [-0.2, -0.8, 0.0]},  # as a recording of 0.1.0 has it
        YAM
        | {f"{side}_arm.base_frame": "world" for side in ("left", "right")}
        | {f"{side}_arm.base_offset": NONE for side in ("left", "right")},
    ],
)
def test_an_unusual_cell_is_no_mistake(values):
    assert not refusals(values) and not settings_warnings(make_settings(values))


def test_every_limit_in_a_smaller_unit_is_refused():
    """The units are read from the descriptions, so a new limit is covered too."""
    factors = {"m": (100, 1000), "m/s": (100, 1000), "rad": (57.3,), "rad/s": (57.3,), "s": (1000,)}
    tried = set()
    for name, parameter in parameters_for(get_rig("droid")).items():
        units = [unit for unit in factors if f", {unit}." in parameter.rule.description]
        if parameter.kind is float and not parameter.is_list and parameter.default and units:
            tried.add(name)
            for factor in factors[units[0]]:
                try:
                    assert refusals({name: parameter.default * factor}), name
                except PraxisError as error:
                    assert f"{name} must be from" in str(error)
    assert len(tried) >= 20


def test_each_of_the_synthetic_limits_is_refused_by_itself():
    values = read_values(shipped_config("synthetic.yaml"))
    limits = [name for name in values if name.startswith("guard.") and "check_" not in name]
    assert limits and all(refusals({name: values[name]}) for name in limits)
    assert len(refusals(values)) == len(limits) + 1  # and the workspace


def test_a_server_of_the_first_release_tells_of_stand_in_weights_only_in_its_notices():
    fields = {"name": "", "digest": "", "backend": "cpu", "precision": "", "synthetic": False}
    old = partial(Description, **fields, tasks=("pick",), policy=policy_settings("droid"))
    assert old(notices=["It knows only a simulated cell. Do not let it move a real arm."]).stand_in
    assert not old(notices=["This bundle is unchecked."]).stand_in


def test_a_joint_with_no_limit_is_refused():
    limits = np.array([[-1.0] * 6, [1.0] * 6])
    limits[:, 4] = -np.inf, np.inf
    (refusal,) = refusals(SO101, limits)
    assert "no limit on wrist_roll" in refusal
    assert not refusals(SO101 | {"arm.joint_min": [-3] * 5, "arm.joint_max": [3] * 5}, limits)


def test_a_franka_in_its_root_frame_is_only_a_warning():
    values = {"arm.base_frame": "base"}
    assert not refusals(values) and "link0" in settings_warnings(make_settings(values))[0]


def test_advice_names_the_config_where_an_install_has_it(tmp_path, monkeypatch):
    installed = tmp_path / "share/praxis_ros/config/so101.yaml"
    installed.parent.mkdir(parents=True)
    installed.touch()
    module = tmp_path / "lib/python3.12/site-packages/praxis_ros/settings/shipped.py"
    monkeypatch.setattr(shipped, "__file__", str(module))
    with pytest.raises(PraxisError, match=f"{installed} is a working example"):
        make_settings({"rig": "so101"})
