"""A config cannot silently lose a limit or `dry_run`."""

import random
from pathlib import Path

import pytest
import yaml

from praxis_ros.errors import PraxisError
from praxis_ros.settings import dump_settings, flatten, load_settings, make_settings
from praxis_ros.settings.files import check_params_files, read_values
from praxis_ros.settings.rules import settings_warnings

CONFIG = Path(__file__).parents[2] / "config"
SO101 = read_values(CONFIG / "so101.yaml")


def write(tmp_path, sections):
    """The k-th section sets `guard.max_speed` to k."""
    tree = {
        name: {"ros__parameters": {"guard.max_speed": number}}
        for number, name in enumerate(sections.split(), 1)
    }
    tree_of_another = {"driver": {"ros__parameters": {"autostart": True}}} if len(tree) > 1 else {}
    path = tmp_path / "cell.yaml"
    path.write_text(yaml.safe_dump(tree | tree_of_another, sort_keys=False))
    return path


@pytest.mark.parametrize(
    ("sections", "node", "winner"),
    [
        ("praxis", "/left/praxis", 1),
        ("policy_node", "/left/praxis", 1),
        ("/left/**", "/left/arm/praxis", 1),
        ("/** praxis", "/left/praxis", 2),
        ("/**/praxis /**", "/praxis", 1),
        ("/** /*/praxis", "/left/praxis", 2),
        ("/** /left/praxis", "/right/praxis", 1),
        ("/** /arm1/praxis", "/arm2/praxis", 1),
        ("/** /left/**", "/right/praxis", 1),
        ("/left/** /right/**", "/right/praxis", 2),
        ("/right/** /left/praxis", "/right/praxis", 1),
        ("/** /left/praxis /right/praxis", "/left/praxis", 2),
        ("/** praxis praxis2", "/praxis", 2),
        ("/** left_policy", "/right_policy", 1),
    ],
)
def test_the_nodes_own_section_wins_and_no_other_namespaces(tmp_path, sections, node, winner):
    assert read_values(write(tmp_path, sections), node) == {"guard.max_speed": winner}


@pytest.mark.parametrize(
    ("sections", "node"),
    [
        ("/left/praxis", "/right/praxis"),
        ("/left/praxis", "/praxis"),
        ("/left/**", "/right/praxis"),
        ("/** policy_node", "/praxis"),
        ("/** /**/policy_node", "/left/praxis"),
        ("/** my_robot", "/praxis"),
        ("/** /left", "/left/praxis"),
        ("/** /left/praxis", "/praxis"),
        ("/** /rigth/praxis", "/right/praxis"),
        ("/** /right/praxis", "/cell/right/praxis"),
        ("/** /*/praxis", "/cell/right/praxis"),
        ("/** /prax*", "/praxis"),
        ("praxis Praxis", "/praxis"),
        ("praxis policy_node", "/praxis"),
        ("praxis /left/praxis", "/right/praxis"),
    ],
)
def test_a_section_that_would_be_lost_is_refused(tmp_path, sections, node):
    path = write(tmp_path, sections)
    with pytest.raises(PraxisError, match=f"would not reach this node, which is {node}"):
        read_values(path, node)
    with pytest.raises(PraxisError, match="would not reach"):
        check_params_files([str(path)], node)


def test_the_command_line_cannot_lose_a_setting(tmp_path):
    check = pytest.importorskip("praxis_ros.ros.parameters").check_command_line
    names = flatten(make_settings())
    check(
        ["n", "--ros-args", "-r", "__ns:=/a", "-p", "dry_run:=true", "-r", "a:=b"],
        "/a/praxis",
        names,
    )
    for words in (
        "dry_run:=true",
        "--dry-run",
        "-p dry_run:=true",
        "--ros-args -r guard.max_speed:=0.2",
        "--ros-args -p policy_node:dry_run:=true",
        f"--ros-args --params-file {write(tmp_path, 'praxis')}",
    ):
        with pytest.raises(PraxisError, match="would not"):
            check(["n", *words.split()], "/a/praxis", names)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"arm.command.offset": [0, 0, 103.4, 0, 0, -45]}, "millimetres.*degrees"),
        ({"arm.command.offset": [0, 0, 0.1034, 0, 0, -45]}, "degrees"),
        ({"arm.pose.offset": [0, 0, 10.34, 0, 0, 0]}, "centimetres"),
        ({"arm.base_offset": [250, 300, 0, 0, 0, 0]}, "millimetres"),
        (SO101 | {"arm.joint_min": [-100] * 5, "arm.joint_max": [100] * 5}, "degrees"),
        ({"arm.base_frame": "world"}, "poses are not in world"),
        (
            {
                "arm.base_frame": "right_fr3_link0",
                "arm.joints": [f"left_fr3_joint{number}" for number in range(1, 8)],
            },
            "not in right_fr3_link0",
        ),
    ],
)
def test_a_wrong_unit_or_frame_is_refused_unless_the_check_is_off(values, words):
    with pytest.raises(PraxisError, match=words):
        make_settings(values)
    make_settings(values | {"guard.check_config": False})


ODD_VALUES = [
    *("~", "~nobody-here/x", "2024-13-45", ".inf", "1e999", "0x_", "1:2:3", "=", "<<", "[]", "*a"),
    *("9" * 5000, "0x" + "f" * 5000, "9" * 60, "a" * 300, "'['", "'[2024-13-45]'", "[[]]"),
    *('"\\0"', '"~\\0"', '"\\ud800"', '"\\UFFFFFFFF"', "{[a]: b}", "&a [*a]", "[a, {b: c}]"),
    *(f"!!{tag} {v}" for tag in ("int", "bool", "map", "set", "binary") for v in ("x", "[x]")),
    "[1e308, 1e308, 1e308, 1e308, 0, 0]",
]


def test_any_value_is_accepted_or_refused_with_a_message(tmp_path):
    names, path = list(flatten(make_settings())), tmp_path / "cell.yaml"
    chance, taken = random.Random(0), 0
    for value in ODD_VALUES:
        for name in ("rig", "output", "seed", "arm.joints", *chance.sample(names, 4)):
            path.write_text(f"{name}: {value}")
            for given in ((path,), (None, None, {name: value})):
                try:
                    settings = load_settings(*given)
                except PraxisError:
                    continue
                taken += 1
                Path(settings.output).expanduser()
                dump_settings(settings).encode()
                settings_warnings(settings)
    assert taken > 50


def test_a_date_is_a_folders_name_and_a_folder_keeps_its_slash(tmp_path):
    (tmp_path / "cell.yaml").write_text("output: 2026-01-31\nrecord: runs/")
    settings = load_settings(tmp_path / "cell.yaml")
    assert (settings.output, settings.record) == (f"{tmp_path}/2026-01-31", f"{tmp_path}/runs/")
