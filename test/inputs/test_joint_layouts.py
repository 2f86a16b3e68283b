import random

import pytest
from rclpy.serialization import serialize_message
from sensor_msgs.msg import JointState
from support import bags

from praxis_ros.bags.bag import typestore
from praxis_ros.inputs.joint_layouts import JointLayouts


@pytest.mark.parametrize("names", [["a"], ["ab", "c"], ["abc", "defg", "hijkl"]])
def test_a_message_with_only_velocities_hides_no_positions_from_the_node(names):
    sent = [
        serialize_message(JointState(name=names, **{field: [step / 1000] * len(names)}))
        for step in range(5)
        for field in ("position", "velocity")
    ]
    assert JointLayouts().needed(sent) == [(8, True), (9, True)]


@pytest.mark.parametrize("frame", ["", "base", "b"])
def test_a_tick_needs_each_publishers_newest_and_both_sides_of_a_jump(frame):
    def serialised(name, position):
        message = JointState(name=["left_1", name], position=[0.0, position])
        message.header.frame_id = frame
        return serialize_message(message)

    def places(sent):
        return [place for place, _ in JointLayouts().needed(sent)]

    steady = [serialised("a", 1 + step / 1000) for step in range(20)]
    assert places([*steady[:7], serialised("b", 0.0), *steady[7:]]) == [7, 20]
    assert places([*steady[:7], serialised("a", 0.0), *steady[7:]]) == [6, 7, 8, 20]
    assert len(places([serialised("a", float(step)) for step in range(200)])) == 6
    cut = [steady[0][:size] for size in range(60)]
    assert {is_whole for _, is_whole in JointLayouts().needed(cut)} == {False}


@pytest.mark.parametrize("little_endian", [True, False])
def test_messages_share_a_layout_exactly_if_their_names_and_counts_agree(little_endian):
    dice, layouts, pairs = random.Random(0), JointLayouts(), set()
    for step in range(500):
        names = tuple(dice.sample(["a", "b", "ab", "joint_1", "ö"], dice.randrange(4)))
        count = dice.choice([0, len(names)])
        message = bags.joint_state(names, [dice.random()] * count, step)
        data = typestore().serialize_cdr(message, message.__msgtype__, little_endian=little_endian)
        layout = layouts.of(bytes(data))
        pairs.add((layout, (names, count)))
        assert layout is not None
        assert layouts.of(bytes(data[: dice.randrange(len(data))])) != layout
    assert len(pairs) == len(dict(pairs)) == len({fields for _, fields in pairs})
