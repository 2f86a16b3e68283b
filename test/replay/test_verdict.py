"""The report's verdict, its limits and `--strict`."""

import dataclasses
import re

import numpy as np
import pytest
from support.bags import START_NS, episode_messages, made_up_rows, write_bag
from support.cell import Cell, cell_settings
from support.manifests import policy_settings
from support.replay import ChecksumPolicy, actions_of, report_data, summary_of

from praxis_ros.control import Cause
from praxis_ros.report import Trace
from praxis_ros.report.limits import KINDS
from praxis_ros.settings import flatten
from praxis_ros.settings.declaration import Guard

LEAP, LEAP_ROW = 0.442, 10
FLOOR = ("--set", "arm.workspace_min=[-0.2, -0.8, 0.1]")  # which the leap ends below


@pytest.fixture
def bag(tmp_path):
    return write_bag(tmp_path / "bag", episode_messages(made_up_rows(60)))


@pytest.fixture
def leap(monkeypatch):
    """Each episode's first chunk holds one row that is 442 mm too low."""
    predict = ChecksumPolicy.predict

    def leaping(self):
        rows = predict(self)
        if self._chunks == 1:
            rows[LEAP_ROW] = rows[LEAP_ROW - 1] - LEAP * np.eye(7)[2]
        return rows

    monkeypatch.setattr(ChecksumPolicy, "predict", leaping)


def limits_of(summary):
    return {limit["name"]: limit for limit in summary["limits"]}


def page_of(output):
    return (output / "report.html").read_text()


def mood_of(output):
    return re.search(r'class="verdict (\w+)"', page_of(output))[1]


def test_a_clean_run_is_green_with_the_worst_values_of_its_actions(bag, replay, capsys):
    output = replay(bag, "--strict")
    summary, actions = summary_of(output), actions_of(output)
    limits = limits_of(summary)
    speeds = 15 * np.linalg.norm(np.diff(actions[:, 1:4], axis=0), axis=1)
    speed = limits["guard.max_speed"]
    assert (speed["limit"], speed["worst"]) == (1.5, pytest.approx(speeds.max(), rel=1e-5))
    assert speed["margin"] == 1.5 - speed["worst"]
    assert speed["elapsed_s"] == pytest.approx((speeds.argmax() + 1) / 15, abs=1e-3)
    for column, axis in enumerate("xyz", 1):
        ends = [limits[f"arm.workspace_{end}.{axis}"]["worst"] for end in ("min", "max")]
        assert ends == pytest.approx([actions[:, column].min(), actions[:, column].max()])
    assert not any(limit["exceeded"] for limit in limits.values())
    assert (summary["passed"], summary["limits_not_checked"], mood_of(output)) == (True, [], "good")
    assert "Within the limits: all 60 targets" in capsys.readouterr().out


def test_ignored_limits_are_counted_and_never_green(bag, replay, leap):
    output = replay(bag, *FLOOR, "--ignore-limits", "--strict", status=1)
    summary = summary_of(output)
    assert (summary["actions"], summary["stops"]) == (60, [])
    assert summary["would_stop_counts"] == {"workspace": 1, "speed": 1}  # down, and back up
    over = {name: limit for name, limit in limits_of(summary).items() if limit["exceeded"]}
    ticks = {name: limit["ticks_over"] for name, limit in over.items()}
    assert ticks == {"guard.max_speed": 2, "arm.workspace_min.z": 1}
    assert over["guard.max_speed"]["worst"] == pytest.approx(15 * LEAP, rel=0.01)
    assert mood_of(output) == "bad"
    assert not re.search(r'class="[^"]*good', page_of(output))
    replay(bag, "--ignore-limits")  # only --strict changes the exit status


def test_the_refused_step_is_measured_and_drawn_in_its_workspace(bag, replay, leap):
    offset = ("--set", "arm.base_offset=[0.1, 0, 0, 0, 0, 1.5707963]")
    output = replay(bag, *FLOOR, *offset, "--strict", status=1)
    summary, data = summary_of(output), report_data(page_of(output))
    assert set(summary["stop_counts"]) == {"workspace"}
    # The stop names one cause, and the other limit that the same target broke still shows.
    assert limits_of(summary)["guard.max_speed"]["worst"] == pytest.approx(15 * LEAP)
    assert "a step of 442 mm" in summary["verdict"]
    assert len(data["space"]["steps"]) == len(data["stops"]) == len(summary["stops"])
    for start, end in data["space"]["steps"]:
        assert np.subtract(end, start) == pytest.approx([0, 0, 0, -442], abs=0.2)
    corners = np.array(data["space"]["boxes"][0]["corners"])
    assert [*corners.min(axis=0), *corners.max(axis=0)] == [-700, -200, 100, 900, 900, 1100]
    drawn = [line for chart in data["charts"] for line in chart["lines"]]
    too_fast = next(line["low"] for line in drawn if line["name"] == "too fast")
    assert too_fast[LEAP_ROW] == pytest.approx(442)


@pytest.mark.parametrize(
    ("name", "lasts"),
    [
        ("max_speed", False),
        ("max_turn_speed", False),
        ("max_following_distance", True),
        ("max_following_angle", True),
    ],
)
def test_a_worst_value_is_exactly_where_the_guard_begins_to_stop(bag, replay, name, lasts):
    worst = limits_of(summary_of(replay(bag)))[f"guard.{name}"]
    replay(bag, "--strict", "--set", f"guard.{name}={worst['worst'] * 1.000001}")
    tight = ("--strict", "--set", f"guard.{name}={worst['worst'] * 0.999999}")
    stop = summary_of(replay(bag, *tight, status=1))["stops"][0]
    assert stop["cause"] == ("not_following" if lasts else "speed")
    assert stop["elapsed_s"] == worst["elapsed_s"]
    ignored = summary_of(replay(bag, *tight, "--ignore-limits", status=1))
    assert set(ignored["would_stop_counts"]) == {stop["cause"]}


def test_a_stale_camera_exceeds_its_limit_with_or_without_limits(tmp_path, replay):
    messages = (
        item
        for item in episode_messages(made_up_rows(45))
        if not (item[1] == "/wrist/image_raw" and 1e9 < item[0] - START_NS < 2e9)
    )
    summary = summary_of(
        replay(write_bag(tmp_path / "bag", messages), "--ignore-limits", "--strict", status=1)
    )
    (over,) = (limit for limit in summary["limits"] if limit["exceeded"])
    assert (over["name"], over["subject"]) == ("guard.max_camera_age", "/wrist/image_raw")
    assert over["worst"] == pytest.approx(5 / 15, abs=1e-6)


def test_a_stop_that_has_no_limit_fails_too(tmp_path, replay):
    messages = list(episode_messages(made_up_rows(30)))
    messages[3 * 10 + 2][2].position[0] = np.nan
    output = replay(write_bag(tmp_path / "bag", messages), "--strict", status=1)
    assert summary_of(output)["verdict"].startswith("Stopped: the guard stopped the arm once")
    assert mood_of(output) == "bad"


def test_a_run_that_checked_no_target_does_not_pass(bag, replay):
    output = replay(bag, "--latency", 4.5, "--strict", status=1)
    summary = summary_of(output)
    assert (summary["stops"], mood_of(output)) == ([], "warn")
    assert summary["verdict"].startswith("Nothing was checked")
    assert "max_speed" in summary["limits_not_checked"]
    assert not re.search(r'class="[^"]*good', page_of(output))


def test_a_fallback_from_overlap_is_in_the_headline_and_on_the_console(bag, replay, capsys):
    output = replay(bag, "--latency", 1.3, "--set", "schedule.mode=overlap", "--strict")
    assert re.search(r'class="verdict warn"[^>]*><b>[^<]*overlap fell back', page_of(output))
    console = capsys.readouterr()
    assert "overlap fell back" in console.out
    assert "overlap needs 0.8 s or less" in console.err


def test_every_limit_of_the_guard_is_reported_or_known_not_to_be():
    numbers = {field.name for field in dataclasses.fields(Guard) if field.type is float}
    unmeasured = {"start_timeout", "start_margin", "link_timeout", "hold_distance", "hold_angle"}
    assert numbers - KINDS.keys() == unmeasured | {"urdf_tolerance", "clearance"}


@pytest.mark.parametrize("rig", ["droid", "yam", "so101"])
def test_under_any_limits_a_limit_is_exceeded_just_when_the_guard_stops(rig):
    random, causes = np.random.default_rng(0), set()
    tight = {
        "guard.max_speed": (0.01, 0.2),
        "guard.max_turn_speed": (0.02, 0.3),
        "guard.max_joint_speed": (0.02, 0.2),
        "guard.max_following_distance": (0.005, 0.08),
        "guard.max_following_angle": (0.005, 0.1),
        "guard.inference_timeout": (0.15, 0.6),
    }
    for _ in range(25):
        values = {name: random.uniform(*span) for name, span in tight.items()}
        cell = Cell(cell_settings(rig, values))
        cell.follows = random.random() < 0.5
        trace = Trace(cell.settings, policy_settings(rig, tile_height=32, tile_width=32))
        cell.controller.start()
        for tick in cell.run(25):
            trace.add(tick, [None] * len(cell.settings.arms))
            measures = tick.findings.measures if tick.findings else ()
            assert any(measure.exceeded for measure in measures) == (tick.stop is not None)
            causes.add(tick.stop and tick.stop.cause)
        settings = flatten(cell.settings)
        for limit in trace.limits.summary()["limits"]:
            assert settings.get(limit["name"], limit["limit"]) == limit["limit"]
    assert causes >= {Cause.SPEED, Cause.NOT_FOLLOWING, Cause.INFERENCE_TIMEOUT}
