"""Each chunk is checked against the arm itself, the table, boxes and the other arm."""

import numpy as np
import pytest
import trimesh
from support.stiff import SEVEN, UR5E, StiffCell, stiff_values, urdf_of

from benchmarks.collisions import Trial
from praxis_ros.control import Cause
from praxis_ros.control.setup import missing_collision_checks
from praxis_ros.errors import PraxisError
from praxis_ros.motion.collisions import collision_model
from praxis_ros.motion.shapes import LinkShapes
from praxis_ros.rigs import kinematics
from praxis_ros.rigs.so101 import SO101
from praxis_ros.settings import make_settings

RAMP = np.arange(1, 25)[:, None] / 24


def moving(move, values=None):
    cell = StiffCell(values, solid=True)
    cell.play(RAMP * np.pad(move, (0, 7 - len(move))))
    cell.controller.start()
    ticks = [cell.tick() for _ in range(30)]
    return cell, next((tick.stop for tick in ticks if tick.stop), None)


def wall(y):
    return {"arm.boxes": [0.3, y, 0.0, 0.7, y + 0.002, 0.45], "arm.box_names": ["pane"]}


def test_a_chunk_towards_a_box_never_moves_the_arm_and_the_stop_names_all():
    cell, stop = moving([0, 0.3], wall(0.2))
    assert stop.cause is Cause.COLLISION and stop.setting == "arm.allowed_contacts"
    assert stop.message == "in 0.9 s, the arm's fingers would hit the box pane"
    assert np.ptp(cell.path, axis=0).max() == 0


@pytest.mark.parametrize("values", [wall(0.7), wall(0.2) | {"guard.check_collisions": False}])
def test_the_same_chunk_is_played_if_nothing_is_found_in_its_way(values):
    cell, stop = moving([0, 0.3], values)
    assert stop is None and np.ptp(cell.flanges()[:, 1, 3]) > 0.2


def test_a_cartesian_controller_is_checked_on_the_joints_that_it_will_need():
    _, stop = moving([0, 0.3], wall(0.2) | {"arm.command.type": "pose"})
    assert stop.cause is Cause.COLLISION


def test_the_fingers_slide_on_the_table_and_a_wrist_does_not():
    table = {"arm.table_height": 0.3, "arm.allowed_contacts": ["l2 table"]}  # above the shoulder
    assert moving([0.1, 0, -0.06], table)[1] is None
    _, stop = moving([0, 0, -0.13, 1.5], table | {"guard.max_table_depth": 0.2})
    assert stop.cause is Cause.COLLISION and stop.message.endswith("would hit the table")


def model_of(values=None, arm=UR5E):
    return collision_model(
        make_settings(stiff_values(arm) | (values or {})), [urdf_of(arm, solid=True)]
    )


def path(*postures):
    return np.pad(np.array(postures, float), ((0, 0), (0, 1)))


def test_the_arm_against_itself_and_contacts_that_the_user_allows():
    folded = path(UR5E[2], [2.9, -1.6, 3.1, -1.67, -1.57, 0], [2.9, -1.6, 3.1, -1.67, 3, 0])
    fault = model_of().first_collision(folded)
    link, other = fault.message.removeprefix("the arm's ").split(" would hit the arm's ")
    later = model_of({"arm.allowed_contacts": [f"{other} {link}"]}).first_collision(folded)
    assert later.row >= fault.row and later.message != fault.message


def test_a_thin_box_is_found_between_two_rows_and_an_arm_may_leave_one():
    model, turn = model_of(wall(0.2)), np.eye(6)[0]
    hit = model.first_collision(path(UR5E[2], UR5E[2] + 1.2 * turn))
    touching = UR5E[2] + 1.2 * (hit.row + 1) * turn
    assert -1 < hit.row < 0
    assert model.first_collision(path(touching, UR5E[2])) is None
    assert model.first_collision(path(touching, touching + 0.002 * turn)) is not None


def test_two_arms_are_checked_against_each_other():
    values = {"rig": "yam"}
    for side, y in (("left", 0.3), ("right", -0.3)):
        values |= {f"{side}_{name}": value for name, value in stiff_values().items()}
        values |= {f"{side}_arm.{part}.topic": side + part for part in ("command", "gripper")}
        values[f"{side}_arm.base_offset"] = [0, y, 0, 0, 0, 0]
    model = collision_model(make_settings(values), [urdf_of(UR5E, solid=True)] * 2)
    rest, turn = path(UR5E[2])[0], 0.6 * np.eye(7)[0]
    assert model.first_collision(np.array([[*rest, *rest], [*rest + turn, *rest - turn]])) is None
    fault = model.first_collision(np.array([[*rest, *rest], [*rest - turn, *rest + turn]]))
    assert "the left_arm's" in fault.message and "the right_arm's" in fault.message


@pytest.mark.parametrize("arm", [UR5E, SEVEN], ids=["six", "seven"])
def test_mujoco_finds_no_contact_that_the_checks_miss(arm):
    frames = urdf_of(arm, limit=3.1, solid=True), "l0", f"l{len(arm[0]) + 1}"
    result = Trial(*frames, arm[2]).run(60)
    assert result["contacts"] > 5 and result["missed"] == 0
    assert result["clear"] > 15 and result["clear_but_stopped"] <= 1


def test_that_judge_fails_the_checks_when_they_are_off():
    assert Trial(urdf_of(UR5E, solid=True), "l0", "l7", UR5E[2], checks=False).run(18)["missed"]


def link_with(geometry):
    collision = f'<collision><origin xyz="0 0 1"/><geometry>{geometry}</geometry></collision>'
    return f'<robot><link name="a">{collision}</link></robot>'


@pytest.mark.filterwarnings("ignore::DeprecationWarning:collada")
@pytest.mark.parametrize("suffix", ["stl", "STL", "obj", "dae"])
@pytest.mark.parametrize("form", ["package://arm/{}", "file://{root}/share/arm/{}", "share/arm/{}"])
def test_meshes_are_found_and_scaled(tmp_path, monkeypatch, suffix, form):
    monkeypatch.setenv("AMENT_PREFIX_PATH", f"/nowhere:{tmp_path}")
    (tmp_path / "share/arm").mkdir(parents=True)
    data = trimesh.creation.box((100, 200, 300)).export(file_type=suffix.lower())
    (tmp_path / f"share/arm/a.{suffix}").write_bytes(data if suffix != "obj" else data.encode())
    name = form.format(f"a.{suffix}", root=tmp_path)
    [shape] = LinkShapes(
        link_with(f'<mesh filename="{name}" scale=".001 .001 .002"/>'), tmp_path
    ).of("a")
    np.testing.assert_allclose(np.ptp(shape.vertices, axis=0), [0.1, 0.2, 0.6])
    assert shape.origin[2, 3] == 1


@pytest.mark.parametrize(
    ("geometry", "words"),
    [
        ('<mesh filename="package://arm/a.stl"/>', "not on this computer"),
        ('<mesh filename="damaged.stl"/>', "cannot read the mesh"),
        ('<mesh filename="damaged.dae"/>', "cannot read the mesh"),
        ('<cylinder radius="0" length="1"/>', "without a shape or size"),
        ('<box size="1 1"/>', 'size="1 1"'),
        ("", "without a shape or size"),
    ],
)
def test_unusable_geometry_is_named(tmp_path, geometry, words):
    for suffix in ("stl", "dae"):
        (tmp_path / f"damaged.{suffix}").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(PraxisError, match=words):
        LinkShapes(link_with(geometry), tmp_path).of("a")


@pytest.mark.parametrize(
    ("values", "refused"),
    [
        ({}, True),
        ({"arm.command.type": "pose", "arm.table_height": 0.0}, True),
        ({"arm.command.type": "pose"} | wall(0.2), True),
        ({"arm.command.type": "pose"}, False),
        ({"simulated_robot": True}, False),
    ],
)
def test_without_geometry_a_real_arm_starts_only_if_nothing_relies_on_the_checks(values, refused):
    settings = make_settings(stiff_values() | values)
    stop, refuses = missing_collision_checks(settings, [urdf_of(UR5E)])
    assert "no <collision>" in stop.message and refuses == refused
    assert missing_collision_checks(settings, [urdf_of(UR5E, solid=True)]) is None


def test_a_real_urdf_without_its_meshes_says_which_is_missing(data_dir):
    urdf = kinematics.read_urdf(data_dir / "urdf/fr3/fr3.urdf").urdf
    settings = make_settings({"arm.pose.source": "description"})
    assert (
        "link0.stl is not on this computer" in missing_collision_checks(settings, [urdf])[0].message
    )


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"arm.boxes": [0, 0, 0, 1, 1]}, "6 values"),
        ({"arm.boxes": [0, 0, 1, 1, 1, 0]}, "lowest x, y and z"),
        (wall(0) | {"arm.box_names": ["a", "b"]}, "1 different names"),
        (wall(0) | {"arm.pose.source": "tf", "arm.command.type": "pose"}, "needs the arm's URDF"),
        ({"arm.allowed_contacts": ["l1", "table"]}, "two names"),
    ],
)
def test_mistaken_obstacles_are_refused(values, words):
    with pytest.raises(PraxisError, match=words):
        make_settings(stiff_values() | values)


def test_the_so101s_resting_contacts_name_links_of_its_real_urdf(data_dir):
    links = kinematics.read_urdf(data_dir / "urdf/so101/so101_new_calib.urdf").links
    assert {*" ".join(SO101.arms[0].allowed_contacts).split()} - {*links} == {"table"}
