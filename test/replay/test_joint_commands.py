"""Recordings, replays, reports and datasets of a stiff arm's joint commands, and of homing."""

import dataclasses
import re

import numpy as np
import pytest
from support.replay import ChecksumPolicy, report_data, summary_of
from support.stiff import SEVEN, UR5E, StiffCell

from export_tools.dataset.recordings import scan_recordings
from praxis_ros.bags import Bag
from praxis_ros.control import PERIOD, Cause, LocalInference, Phase
from praxis_ros.control.environment import Environment
from praxis_ros.control.stop_history import Receipt
from praxis_ros.inference.endpoint import Description
from praxis_ros.motion import collisions, spline
from praxis_ros.recording.recorder import Recorder
from praxis_ros.report import report_recording


class Live(Environment):
    """A stiff cell that is recorded from its first `record` on."""

    def __init__(self, bundle, values=None, arm=UR5E, **options):
        home = StiffCell(arm=arm).policy.home[:6] + np.array([0.03, 0, 0.02, 0, 0, 0])
        self.cell = cell = StiffCell({"arm.home": home.tolist(), **(values or {})}, arm, **options)
        self.controller, self.policy = cell.controller, ChecksumPolicy(bundle)
        self.controller.configure(cell.settings, LocalInference(self.policy, 0.3), self, 0)
        self.ticks, self._bundle, self._recorder = [], bundle, None

    def on_event(self, event):
        if self._recorder:
            self._recorder.add_event(event)

    def record(self, path):
        settings, description = self.controller.settings, Description.of(self._bundle)
        self._recorder = Recorder(
            path, settings, description, episodes_before=self.controller.episode
        )
        self.ticks = []
        return self

    def run(self, count):
        for _ in range(count):
            self.ticks.append(self.cell.tick())
            if self._recorder:
                self._recorder.add_tick(self.ticks[-1], self.controller.task)

    def episode(self, ticks=40):
        self.controller.start()
        self.run(ticks)
        self.controller.stop()

    def begin_homing(self):
        self.controller.request_home(Receipt(10**12), self.cell.now)
        self.run(3)

    def go_home(self):
        self.begin_homing()
        while self.ticks[-1].phase is Phase.HOMING:
            self.run(1)
        assert self.ticks[-1].stop.cause is Cause.HOMED

    def close(self):
        self.run(8)
        self._recorder.close()
        return self._recorder.path


def commands_in(path):
    bag = Bag(path)
    topic = "/praxis/recorded/target_pose"
    assert bag.topics[topic].type == "trajectory_msgs/msg/JointTrajectory"
    return [(raw.time_ns, bytes(raw.data)) for raw in bag.raw_messages([topic])]


@pytest.fixture
def day(tmp_path, bundle):
    """Two episodes. The arm goes home after each, the first time with no tick in between."""
    live = Live(bundle, {"arm.table_height": 0.0}).record(tmp_path / "run.mcap")
    live.episode()
    live.go_home()
    live.episode()
    live.run(8)
    live.go_home()
    return live


@pytest.mark.parametrize(("arm", "mode"), [(UR5E, "synchronous"), (SEVEN, "overlap")])
def test_joint_commands_and_homing_replay_to_the_same_bytes(tmp_path, bundle, replay, arm, mode):
    live = Live(bundle, {"schedule.mode": mode}, arm).record(tmp_path / "run.mcap")
    live.episode()
    live.episode()  # begins while the arm brakes
    live.cell.now -= PERIOD // 2  # the node ticks at once for a stop
    live.run(1)
    live.go_home()
    live.controller.start()
    live.run(15)
    live.cell.follows = False  # so that the stop needs a hold
    live.run(12)
    live.controller.stop()
    output = replay(path := live.close())
    summary = summary_of(output)
    assert (summary["matches_recording"], summary["largest_difference"]) == (True, 0)
    assert any(tick.hold is not None for tick in live.ticks)
    assert len(commands_in(path)) == sum(tick.setpoint is not None for tick in live.ticks) > 100
    assert commands_in(output / "outputs.mcap") == commands_in(path)


def test_a_collision_replays_without_the_geometry(tmp_path, bundle, replay, monkeypatch):
    values = {"arm.boxes": [0.3, 0.2, 0.0, 0.7, 0.3, 0.45], "arm.home": [0.5, 0.25, 0.4, 3.1, 0, 0]}
    live = Live(bundle, values, solid=True).record(tmp_path / "run.mcap")
    live.episode(10)
    live.begin_homing()
    path = live.close()
    monkeypatch.setattr(collisions, "_load", None)
    summary = summary_of(replay(path))
    assert summary["matches_recording"] and summary["stops"][-1]["cause"] == Cause.COLLISION


def test_a_replay_notices_other_joint_commands_for_the_same_actions(day, replay, monkeypatch):
    path, braking = day.close(), spline.with_braking

    def gentler(points, limits, jacobian):
        return braking(points, limits._replace(flange_acceleration=1e-4), jacobian)

    monkeypatch.setattr(spline, "with_braking", gentler)
    assert summary_of(replay(path, status=1))["matches_recording"] is False


def test_homing_replays_with_a_grip_from_before_the_recording(tmp_path, bundle, replay):
    live = Live(bundle)
    live.episode()
    live.run(8)
    live.cell.closure = 0.5  # not what was last sent
    live.run(1)
    live.record(tmp_path / "run.mcap").run(1)
    live.go_home()
    live.episode(10)
    assert summary_of(replay(live.close()))["matches_recording"] is True


def test_a_change_of_settings_while_the_arm_brakes_sends_only_joints(tmp_path, bundle):
    live = Live(bundle, {"arm.command.max_acceleration": 1.0}).record(tmp_path / "run.mcap")
    predict = live.policy.predict
    live.policy.predict = lambda: predict() + np.outer(np.arange(21), 0.02 * np.eye(7)[1])
    live.episode(18)
    live.run(2)
    live.controller.change_settings({"seed": 3})
    live.close()
    assert [tick.stop.cause for tick in live.ticks if tick.stop] == [Cause.REQUESTED]
    assert all(tick.setpoint.joints[0] is not None for tick in live.ticks if tick.sent is not None)


def test_a_recording_that_begins_before_an_earlier_episodes_hold_replays(tmp_path, bundle, replay):
    live = Live(bundle, {"arm.command.max_acceleration": 1.0})
    predict = live.policy.predict
    live.policy.predict = lambda: predict() + np.outer(np.arange(21), 0.02 * np.eye(7)[1])
    live.episode(18)
    live.run(1)
    live.controller.change_settings({"record_limit_mb": 100})
    live.policy.predict, live.cell.follows = predict, False
    live.record(tmp_path / "run.mcap").run(10)
    assert any(tick.hold is not None for tick in live.ticks)
    live.cell.follows = True
    live.episode(10)
    assert summary_of(replay(live.close()))["matches_recording"] is True


def test_the_report_shows_the_joints_and_the_limits_and_no_fault(tmp_path, day, replay):
    summary = summary_of(replay(path := day.close(), "--strict"))
    assert summary["passed"] and summary["stop_counts"] == {"requested": 2, "homed": 2}
    limits = {limit["name"]: limit for limit in summary["limits"]}
    assert limits["guard.max_table_depth"]["worst"] == 0
    assert 0.02 < limits["guard.min_singular_value"]["worst"] < 0.3
    highest = np.array(day.cell.path)[:, 0].max()
    assert limits["arm.joint_max.j0"]["worst"] == pytest.approx(highest, abs=0.03)

    report_recording(path, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert 'class="verdict good"' in html and not re.search(r'<td class="bad"', html)
    titles = re.findall(r"<figcaption><b>(.*?)</b>", html)
    lines = {
        (title, line["name"]): np.array(line["low"], float)
        for title, chart in zip(titles, report_data(html)["charts"], strict=True)
        for line in chart["lines"]
    }
    sent = [tick.setpoint.joints[0][3, 1] if tick.setpoint else np.nan for tick in day.ticks]
    np.testing.assert_allclose(lines["j1 (°)", "sent"], np.degrees(sent), rtol=1e-4)
    speed = 150 * np.abs(np.diff(day.cell.path, axis=0)).max()  # ten samples a tick
    assert np.nanmax(lines["Joint speed (rad/s)", "arm"]) == pytest.approx(speed, rel=0.1)
    assert 0 < np.nanmax(lines["Flange acceleration (m/s²)", "arm"]) < 3.5
    predicted = [bool(tick.action) and tick.phase is not Phase.HOMING for tick in day.ticks]
    assert np.isfinite(lines["x (mm)", "predicted"]).tolist() == predicted
    assert ("x (mm)", "refused") not in lines
    assert np.isfinite(lines["Step between targets (mm)", "seam"]).sum() == 2


@pytest.mark.parametrize(
    ("setting", "value"),
    [("guard.max_speed", 0.1), ("guard.min_singular_value", 0.2), ("arm.table_height", 0.45)],
)
def test_a_plan_that_is_stopped_ahead_shows_the_exceeded_limit(tmp_path, bundle, setting, value):
    live = Live(bundle, {setting: value}).record(tmp_path / "run.mcap")
    predict, step = live.policy.predict, -0.012 * np.append(live.cell.policy.home[:3], [0] * 4)
    live.policy.predict = lambda: predict() + np.outer(np.arange(21), 2 * step)
    live.episode(10)
    report_recording(live.close(), tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    name = setting.replace("arm.table_height", "guard.max_table_depth")
    assert "Outside the limits" in html and re.search(f'<td class="bad">[^<]*<small>{name}', html)
    assert np.ptp(live.cell.path, axis=0).max() == 0


def test_a_dataset_has_the_policys_poses_and_no_homing(day):
    day.begin_homing()
    day.controller.take_over()
    day.run(4)
    day.controller.stop()
    (source,), _ = scan_recordings([day.close()], False, None)
    played = [tick for tick in day.ticks if tick.action and tick.phase is Phase.MOVING]
    samples = list(source.samples())
    assert [sample.episode for sample in samples] == [tick.episode for tick in played]
    assert np.array_equal([s.action for s in samples], [tick.action.values for tick in played])
    assert max(np.abs(tick.sent - tick.action.values).max() for tick in played) > 1e-3
    episodes = [dataclasses.asdict(episode) for episode in source.episodes.values()]
    assert [episode["cause"] for episode in episodes] == [Cause.REQUESTED] * 2
    assert sum(episode["frames"] for episode in episodes) == len(played)
