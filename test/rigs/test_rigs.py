import numpy as np
import pytest
from lerobot.policies.praxis.praxis_core import bimanual, single_arm, so101

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import RIGS, get_rig


@pytest.mark.parametrize("rig", RIGS.values(), ids=RIGS)
def test_the_arms_cover_every_value_once_and_in_order(rig):
    columns = list(range(len(rig.value_names)))
    covered = []
    for arm in rig.arms:
        assert (arm.pose is None) != (arm.joints is None)
        assert rig.value_names[arm.gripper].endswith("gripper")
        covered += [*columns[arm.pose or arm.joints], arm.gripper]
    assert covered == columns
    assert len(set(rig.value_names)) == len(rig.action_ranges) == len(rig.example_state())


@pytest.mark.parametrize(
    ("name", "module"), [("droid", single_arm), ("yam", bimanual), ("so101", so101)]
)
def test_cameras_are_lerobots(name, module):
    rig = get_rig(name)
    assert (rig.views, rig.native_view) == (module.VIEWS, module.NATIVE_VIEW)
    assert rig.fit_box == getattr(module, "RESTRICT_SIDE", None)


def test_errors_take_angles_the_short_way_and_joints_as_they_are():
    a, b = np.zeros((2, 1, 14))
    a[0, [0, 10]], b[0, 10] = (0.0186, np.pi - 0.05), -np.pi + 0.05
    expected = np.zeros((1, 14))
    expected[0, [0, 10]] = 0.1
    np.testing.assert_allclose(get_rig("yam").errors(a, b), expected)
    assert get_rig("so101").difference([3.0] * 6, [-3.0] * 6).tolist() == [6.0] * 6


def test_an_unknown_rig_lists_the_known_ones():
    with pytest.raises(PraxisError, match=r"no rig named 'ur5'.*droid, yam, so101"):
        get_rig("ur5")
