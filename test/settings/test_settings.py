import codecs
import re
from pathlib import Path

import pytest

from export_tools.demo.cell import SYNTHETIC_LIMITS
from praxis_ros.errors import PraxisError
from praxis_ros.settings import dump_settings, flatten, load_settings, make_settings
from praxis_ros.settings.files import read_values
from praxis_ros.settings.reference import parameter_table

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "config").rglob("*.yaml"))
CLEAN = "/**:\n  ros__parameters:\n    guard:\n      max_speed: 0.5\n"


def load(tmp_path, content):
    path = tmp_path / "cell.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(path)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_every_shipped_config_loads_and_survives_a_round_trip(path, tmp_path):
    settings = load_settings(path)
    assert make_settings(flatten(settings)) == settings
    assert load(tmp_path, dump_settings(settings)) == settings


def test_the_sim_config_has_the_defaults_and_the_demo_has_the_synthetic_limits():
    sim = load_settings(ROOT / "config/sim.yaml")
    home = {"arm.home": sim.arms["arm"].home, "arm.home_opens_gripper": True}
    assert sim == make_settings({"simulated_robot": True} | home)
    assert load_settings(ROOT / "config/synthetic.yaml") == make_settings(SYNTHETIC_LIMITS)


def test_the_parameters_that_the_manual_names_are_in_the_generated_table():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    named = set(re.findall(r"`((?:arm|cameras|guard|schedule)(?:\.\w+)+)[`:]", manual))
    listed = set(re.findall(r"^\| `([\w.]+)`", parameter_table(), re.M))
    assert "arm.workspace_min" in named
    assert named - listed == set()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        b"# 45\xb0 in Windows-1252\n" + CLEAN.encode(),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("0.5", "5e-1"),
        CLEAN.replace("0.5", "'0.5'"),
        CLEAN.replace("0.5", "0.5\t# half"),
        CLEAN.replace("/**", "praxis"),
        CLEAN.replace("/**", "/cell/renamed"),
        "guard.max_speed: 0.5",
        "cell:\n  praxis:\n    ros__parameters: {guard.max_speed: 0.5}\n"
        "other:\n  ros__parameters: {unknown: 1}",
        "praxis:\n  ros__parameters: {guard.max_speed: 0.5}\n" + CLEAN.replace("0.5", "9"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(tmp_path, content):
    assert load(tmp_path, content) == make_settings({"guard.max_speed": 0.5})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("max_speed", "max_sped"), r"guard.max_sped. Did you mean guard.max_speed\?"),
        ("max_speed: 0.5", r"Did you mean guard.max_speed\?"),
        ("cameras: {wrsit: {topic: a}}", "Did you mean cameras.wrist.topic"),
        (CLEAN.replace("0.5", "0,5"), "must be a number, not '0,5'"),
        (CLEAN.replace("0.5", ".nan"), "must be a number"),
        (CLEAN.replace("0.5", "true"), "must be a number"),
        (CLEAN.replace("0.5", "-1"), "from 0.001 to 100"),
        (CLEAN.replace("0.5", ""), "has no value"),
        (CLEAN + "      max_speed: 5\n", "line 5.*repeated"),
        (CLEAN + "    guard.max_speed: 5\n", "given twice"),
        (CLEAN + "  dry_run: true\n", "outside `ros__parameters`"),
        (CLEAN.replace("    guard", "\tguard"), "line 3: not valid YAML"),
        ("a:\n  ros__parameters: {x: 1}\nb:\n  ros__parameters: {x: 1}", "none is plainly for"),
        (CLEAN.replace("max_speed: ", "a:\xa01\n      b: "), "no-break spaces"),
        ("", "one table"),
        ("a: &a {b: *a}", "nested too deeply"),
        ("a: !!python/name:os.system", "not valid YAML"),
        ("#" * 300_000, "over 256 KiB"),
        ("dry_run: 1", "true or false"),
        ("schedule.mode: async", "one of synchronous, overlap"),
        ("arm.workspace_min: [0, 0]", "needs 3 values"),
        ("arm.command.topic: target pose", "ROS name"),
        ("cameras.wrist.topic: /exterior/image_raw", "a topic of its own"),
        ("arm.command.type: joint_positions", "need the arm's URDF"),
        ("arm.tool_frame: fr3_hand_tcp", "ends at the flange"),
        ("arm.pose.urdf: robot.urdf", "given but not used"),
        ("rig: so101", "config/so101.yaml"),
        ("rig: ur5", "no rig named"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(tmp_path, content, words):
    with pytest.raises(PraxisError, match=words):
        load(tmp_path, content)


def test_aliases_cannot_make_a_small_file_huge(tmp_path):
    lines = ["a0: &a0 {x: 1}"] + [
        f"a{n}: &a{n} {{{', '.join(f'k{k}: *a{n - 1}' for k in range(10))}}}" for n in range(1, 11)
    ]
    with pytest.raises(PraxisError, match="too many"):
        load(tmp_path, "\n".join(lines))


def test_paths_are_relative_to_the_file(tmp_path):
    settings = load(tmp_path, "arm.pose: {source: urdf, urdf: robot.urdf}\nbundle: /models/b")
    assert settings.arms["arm"].pose.urdf == str(tmp_path / "robot.urdf")
    assert settings.bundle == "/models/b"


def test_each_namespace_gets_its_own_section(tmp_path):
    path = tmp_path / "two.yaml"
    path.write_text(
        "/a/praxis:\n  ros__parameters: {seed: 1}\n/b/praxis:\n  ros__parameters: {seed: 2}"
    )
    assert read_values(path, "/b/praxis") == {"seed": 2}


def test_a_config_for_another_rig_than_the_bundles_is_refused():
    with pytest.raises(PraxisError, match="for rig droid and the bundle is for yam"):
        load_settings(ROOT / "config/droid.yaml", rig="yam")
