import dataclasses
import random
import re
import shutil
import threading

import numpy as np
import pytest
from mcap.reader import make_reader
from support.bags import made_up_rows
from support.cell import Cell, cell_settings
from support.manifests import TASKS
from support.replay import ChecksumPolicy, praxis, small_bundle, summary_of

import praxis_ros
from praxis_ros.bags import Bag
from praxis_ros.control import PERIOD, InferenceError, LocalInference, RunLog
from praxis_ros.control.events import Event
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.machine import processor_name
from praxis_ros.policy.tasks import Encoding
from praxis_ros.recording import journal, recorder
from praxis_ros.recording.reader import Recording
from praxis_ros.recording.recorder import Recorder
from praxis_ros.recording.writer import RunWriter
from praxis_ros.report import report_recording


class Erratic(LocalInference):
    """Takes another time for each chunk, and fails when told to."""

    def __init__(self, policy, seed):
        super().__init__(policy)
        self._random, self.fails = random.Random(seed), False

    def request(self, request):
        self.latency = self._random.choice([0.1, 0.2, 0.35, 0.6, 0.6, 1.3])
        super().request(request)

    def poll(self, now):
        if self.fails:
            self.fails = False
            raise InferenceError("the inference process died")
        return super().poll(now)


class Live:
    """A cell whose controller is recorded, as the node's is."""

    def __init__(self, folder, bundle, dice=0, **values):
        settings = cell_settings(bundle.manifest.policy.rig, values)
        self.cell = Cell(settings, inference=Erratic(ChecksumPolicy(bundle), dice))
        self.path, self.folder = folder / "run.mcap", folder / "live"
        self.recorder = Recorder(self.path, settings, Description.of(bundle))
        self._log = RunLog(self.folder, settings.rig)
        self.call("start", "inf")

    def call(self, *words, **more):
        event = Event(*words, **more)
        self.cell.controller.apply(event)
        self.recorder.add_event(event)

    def run(self, count, deliveries=None):
        for _ in range(count):
            tick = self.cell.tick(deliveries)
            self.recorder.add_tick(tick, self.cell.controller.task)
            self._log.add(tick)

    def close(self):
        self.recorder.close()
        return self._log.close()


def same_actions(live, output):
    return (live.folder / "actions.csv").read_bytes() == (output / "actions.csv").read_bytes()


@pytest.mark.parametrize("mode", ["synchronous", "overlap"])
@pytest.mark.parametrize("seed", range(3))
def test_a_run_with_every_kind_of_event_replays_exactly(tmp_path, bundle, replay, mode, seed):
    live = Live(tmp_path, bundle, seed, **{"schedule.mode": mode, "seed": 40 + seed})
    cell, dice = live.cell, random.Random(seed)

    def jump(ticks):
        cell.now += ticks * PERIOD

    def poison():
        state, cell.state = cell.state, np.full(7, np.nan)
        live.run(1)
        cell.state = state

    events = [
        lambda: live.call("reset"),
        lambda: live.call("set_task", TASKS[1]),
        lambda: (live.call("stop", "lunch"), live.run(5)),
        lambda: live.run(8, deliveries=[]),
        lambda: setattr(cell.inference, "fails", True),
        lambda: jump(2),
        lambda: jump(-100),
        poison,
    ]
    dice.shuffle(events)
    for event in events:
        live.run(dice.randrange(25, 50))
        event()
        live.run(2)
        live.call("start", "1.0")
    expected = live.close()

    output = replay(live.path)
    summary = summary_of(output)
    assert expected["actions"] > 100
    assert len(expected["stop_counts"]) >= 3
    assert same_actions(live, output)
    assert summary["stops"] == expected["stops"]
    fallback = expected["overlap_fallback"]
    assert summary["warnings"] == [f"Overlap fell back: {fallback}."] * bool(fallback)
    assert summary["matches_recording"]


def test_another_bundle_reads_a_sentence_itself_and_not_the_recorded_encoding(
    tmp_path, bundle, replay, monkeypatch
):
    given = []
    monkeypatch.setattr(ChecksumPolicy, "set_task", lambda _, task: given.append(task))
    live = Live(tmp_path, small_bundle(tmp_path / "earlier", seed=1))
    live.call("set_task", TASKS[1], encoding := Encoding(TASKS[1], b"rows"))
    live.run(25)
    live.close()
    replay(live.path, "--ignore-limits")
    assert given == [encoding, TASKS[1]]


def test_a_contact_replays_exactly_and_is_among_the_limits(tmp_path, bundle, replay):
    live = Live(tmp_path, bundle, **{"arm.force_topic": "wrench"})
    for change in (50.0, 10.0, -60.0):
        live.run(20)
        live.cell.force[0] += change
        live.run(2)
        live.call("start", "1.0")
    expected, summary = live.close(), summary_of(output := replay(live.path))
    assert expected["stop_counts"]["contact"] == 2 and summary["stops"] == expected["stops"]
    assert summary["matches_recording"] and same_actions(live, output)
    (force,) = [limit for limit in summary["limits"] if limit["name"] == "guard.max_force"]
    assert (force["worst"], force["limit"], force["unit"]) == (50.0, 40.0, "N")


@pytest.mark.parametrize("rig", ["yam", "so101"])
def test_other_rigs_replay_exactly(tmp_path, bundle, rig):
    other = small_bundle(tmp_path / rig, rig)
    live = Live(tmp_path, other)
    live.run(60)
    assert live.close()["actions"] > 20
    assert praxis("replay", live.path, "--bundle", other.path, "--output", tmp_path / "again") == 0
    assert same_actions(live, tmp_path / "again")


def test_the_recording_is_a_bag_with_the_digest_the_seeds_and_the_commands(tmp_path, bundle):
    live = Live(tmp_path, bundle, dice=1)
    live.run(70)
    actions = live.close()["actions"]
    recording = Recording(Bag(live.path))
    assert recording.run.bundle_digest == bundle.digest
    requests = [(e.seed, e.task) for e in recording.entries() if e.tick.request]
    assert requests[:2] == [(0, TASKS[0]), (1, TASKS[0])]
    with live.path.open("rb") as file:
        topics = [channel.topic for _, channel, _ in make_reader(file).iter_messages()]
    assert topics.count("/praxis/recorded/target_pose") == actions
    assert topics.count(journal.CANVAS_TOPIC) == 70
    report_recording(live.path, tmp_path / "report.html")
    assert f"<b>{actions}</b>actions" in (tmp_path / "report.html").read_text()
    with pytest.raises(PraxisError, match="cannot record to"):
        Live(tmp_path, bundle)


def test_the_report_gives_each_episode_its_own_task_seed_and_limits(tmp_path, bundle, replay):
    live = Live(tmp_path, bundle, seed=7, seed_step=100)
    live.run(30)
    live.call("take_over")
    live.run(15)
    live.call("stop", "done")
    live.call("hand_back")
    live.call("mark", "success", episode=1)
    live.call("set", settings={"guard.max_speed": 0.001})
    live.call("set_task", TASKS[1])
    live.call("start", "0.0")
    live.run(30)
    live.close()
    output = replay(live.path, "--strict", status=1)
    (over,) = (limit for limit in summary_of(output)["limits"] if limit["exceeded"])
    assert (over["name"], over["limit"]) == ("guard.max_speed", 0.001)
    report_recording(live.path, tmp_path / "report.html")
    for page in (output / "report.html", tmp_path / "report.html"):
        html = page.read_text()
        table = html.partition("<h2>Episodes")[2].partition("</table>")[0]
        first, second = (re.split(r"(?:<[^>]*>)+", row)[1:] for row in table.split("</tr>")[1:3])
        assert first[:4] == ["1", TASKS[0], "a person drove for 1.0 s", "7"]
        assert first[7:9] == ["requested", "marked success"]
        assert (second[:3], second[6]) == (["2", TASKS[1], "107"], "speed")
        assert "<h1>2 tasks</h1>" in html
        assert "Outside the limits: the guard stopped the arm once (speed)" in html
        assert "guard.max_speed = 0.001" in html


def shift_actions(monkeypatch, change):
    predict = ChecksumPolicy.predict
    monkeypatch.setattr(ChecksumPolicy, "predict", lambda self: change(predict(self)))


def test_one_bit_of_difference_fails_on_the_same_platform(
    tmp_path, bundle, replay, monkeypatch, capsys
):
    live = Live(tmp_path, bundle)
    live.run(40)
    live.close()
    run = Recording(Bag(live.path)).run
    assert (run.praxis_ros_version, run.processor) == (praxis_ros.__version__, processor_name())
    assert (run.policy_version, run.policy_processor) == (run.praxis_ros_version, run.processor)
    shift_actions(monkeypatch, lambda rows: np.nextafter(rows, 0))
    assert summary_of(replay(live.path, status=1))["matches_recording"] is False
    assert "ticks differ from the live run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "field", ["praxis_ros_version", "processor", "policy_version", "policy_processor"]
)
@pytest.mark.parametrize("value", ["another", ""])
@pytest.mark.parametrize(("shift", "passes"), [(0.0, True), (1e-6, True), (3e-5, False)])
def test_only_rounding_passes_on_another_platform(
    tmp_path, bundle, replay, monkeypatch, capsys, field, value, shift, passes
):
    live = Live(tmp_path, bundle)
    setattr(live.recorder._run, field, value)  # it is written with the first tick
    live.run(40)
    live.close()
    shift_actions(monkeypatch, lambda rows: rows + np.float32([shift, 0, 0, 0, 0, 0, 0]))
    summary = summary_of(replay(live.path, status=int(not passes)))
    assert summary["matches_recording"] is passes
    assert summary["largest_difference"] == pytest.approx(shift, rel=0.1)
    assert ("within rounding" in capsys.readouterr().out) == (passes and shift > 0)


def test_a_recording_is_played_as_a_bag_once_something_is_changed(tmp_path, bundle, replay):
    live = Live(tmp_path, bundle)
    live.run(30)
    live.call("stop", "asked to stop")
    live.run(30)
    live.call("set_task", TASKS[1])
    live.call("start", "0.0")
    live.run(30)
    live.close()
    unchanged = tmp_path / "config.yaml"
    unchanged.write_text("arm: {pose: {source: topic}}\ntask: ''\n")
    assert summary_of(replay(live.path, "--config", unchanged))["matches_recording"]

    other = small_bundle(tmp_path / "other", seed=9).path
    for options, reason in (
        (("--latency", 0), "--latency was given"),
        (("--seed", 3), "seed differs"),
        (("--bundle", other), "the bundle is not the recorded one"),
    ):
        output = replay(live.path, *options)
        summary = summary_of(output)
        assert (summary["actions"], summary["episodes"]) == (60, 2)
        assert summary["matches_recording"] is None
        assert reason in summary["warnings"][0]
        ticks = Bag(output / "outputs.mcap").messages([journal.TICK_TOPIC])
        tasks = [journal.decode(tick.value.data, journal.Entry).task for tick in ticks]
        assert list(filter(None, tasks)) == [TASKS[0]] * 2 + [TASKS[1]] * 2


@pytest.mark.parametrize(
    ("rig", "values"),
    [
        ("droid", {"arm.command.type": "twist", "arm.command.topic": "/servo/twist"}),
        ("yam", {}),
        ("so101", {"arm.command.type": "joint_trajectory"}),
    ],
)
def test_playing_a_recording_or_its_replay_reaches_no_live_topic(tmp_path, bundle, rig, values):
    other = small_bundle(tmp_path / rig, rig)
    live = Live(tmp_path, other, **values)
    live.run(40)
    live.call("stop", "done")
    live.run(1)
    live.close()
    assert praxis("replay", live.path, "--bundle", other.path, "--output", tmp_path / "again") == 0
    own = {journal.RUN_TOPIC, journal.TICK_TOPIC, journal.CANVAS_TOPIC, journal.MARKERS_TOPIC}
    for path in (live.path, tmp_path / "again/outputs.mcap"):
        others = Bag(path).topics.keys() - own
        assert len(others) >= 3 and all(name.startswith("/praxis/recorded/") for name in others)


def test_a_long_recording_goes_on_in_further_files_and_is_read_whole(
    tmp_path, bundle, replay, monkeypatch
):
    monkeypatch.setattr(recorder, "FILE_BYTES", 80_000)
    live = Live(tmp_path / "a [1]", bundle)
    live.run(150)
    assert live.recorder.healthy and not live.recorder.start_blockers()
    actions = live.close()["actions"]
    files = Bag(live.path).files
    assert len(files) > 10 and files[1].name == "run.part2.mcap"
    for path in (live.path, files[2], live.path.parent):
        output = replay(path)
        assert same_actions(live, output) and summary_of(output)["matches_recording"]
        assert summary_of(output)["ticks"] == 150
    assert summary_of(replay(live.path))["warnings"] == []
    report_recording(live.path, tmp_path / "report.html")
    assert f"<b>{actions}</b>actions" in (tmp_path / "report.html").read_text()

    files[-1].unlink()
    assert f"goes on in {files[-1].name}" in summary_of(replay(live.path))["warnings"][0]
    files[5].unlink()
    assert "is lost" in summary_of(replay(live.path))["warnings"][0]
    live.path.unlink()
    replay(files[1], status=2)
    with pytest.raises(PraxisError, match=r"run\.part2\.mcap exists"):
        Live(live.path.parent, bundle)


def test_a_recording_leaves_a_reserve_on_its_disk(tmp_path, bundle, replay, monkeypatch):
    def usage(folder):
        used = sum(file.stat().st_size for file in tmp_path.glob("*.mcap"))
        return real._replace(total=10**12, free=recorder.RESERVE_BYTES + 50_000 - used)

    real = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(recorder, "FLUSH_SECONDS", 0)
    live = Live(tmp_path, bundle)
    live.run(100)
    live.close()
    assert "the disk has only" in live.recorder.start_blockers()[0].message
    summary = summary_of(replay(live.path))
    assert summary["matches_recording"] and 10 < summary["ticks"] < 60 and not summary["warnings"]
    with pytest.raises(PraxisError, match="the disk has only"):
        Recorder(tmp_path / "next.mcap", live.cell.settings, Description.of(bundle))
    assert not (tmp_path / "next.mcap").exists()


def test_a_recording_from_before_time_limits_has_none(tmp_path, bundle):
    live = Live(tmp_path, bundle)
    del live.recorder._run.settings["max_episode_time"]  # it is written with the first tick
    live.run(1)
    live.close()
    assert Recording(Bag(live.path)).settings.max_episode_time == 0


@pytest.mark.parametrize("file_bytes", [10**9, 400_000])
def test_the_files_never_pass_their_limit_and_what_fits_replays(
    tmp_path, bundle, replay, monkeypatch, file_bytes
):
    monkeypatch.setattr(recorder, "FILE_BYTES", file_bytes)
    live = Live(tmp_path, bundle, record_limit_mb=1)
    read, rows = live.cell.inputs.read, made_up_rows(200, size=(32, 64))
    live.cell.inputs.read = lambda now: dataclasses.replace(read(now), frames=next(rows)[0])
    live.run(200)
    assert live.close()["ticks"] == 200
    assert 0.75e6 < sum(file.stat().st_size for file in Bag(live.path).files) <= 1e6
    assert "ended at its limit of 1 MB" in live.recorder.status
    assert not live.recorder.healthy
    (blocker,) = live.recorder.start_blockers()
    assert "record_limit_mb" in blocker.message and "Set `record`" in blocker.fix
    summary = summary_of(replay(live.path))
    assert summary["matches_recording"]
    assert 50 < summary["ticks"] < 100


@pytest.fixture
def disk(monkeypatch):
    """Writing waits until this event is set."""
    ready, write = threading.Event(), RunWriter.write
    monkeypatch.setattr(RunWriter, "write", lambda *given: ready.wait(60) and write(*given))
    yield ready
    ready.set()


def test_a_stalled_disk_drops_frames_and_never_delays_a_tick(
    tmp_path, bundle, replay, disk, monkeypatch
):
    monkeypatch.setattr(recorder, "MAX_WAITING_FRAME_BYTES", 30 * 24)
    live = Live(tmp_path, bundle)
    live.run(100)
    assert live.path.stat().st_size < 100
    assert "69 ticks lost their frames" in live.recorder.status
    disk.set()
    live.close()
    output = replay(live.path)
    assert same_actions(live, output)
    assert summary_of(output)["matches_recording"] is None
    assert "copied from the recording" in summary_of(output)["warnings"][0]


def test_a_disk_that_stays_stuck_ends_the_recording(tmp_path, bundle, replay, disk, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WAITING_TICKS", 30)
    live = Live(tmp_path, bundle)
    live.run(60)
    assert "the disk did not keep up" in live.recorder.status
    disk.set()
    live.close()
    assert summary_of(replay(live.path))["ticks"] in (30, 31)


def test_a_full_disk_ends_the_recording_and_not_the_run(tmp_path, bundle, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(RunWriter, "write", fail)
    live = Live(tmp_path, bundle)
    live.run(60)
    assert live.close()["actions"] > 20
    assert "No space left on device" in live.recorder.status


def test_a_recording_cut_anywhere_replays_up_to_the_cut(tmp_path, bundle, replay):
    live = Live(tmp_path, bundle)
    live.run(80)
    live.close()
    data = live.path.read_bytes()
    for share in (0.35, 0.6, 0.85):
        live.path.write_bytes(data[: int(share * len(data))])
        summary = summary_of(replay(live.path))
        assert summary["matches_recording"]
        assert abs(summary["ticks"] - 80 * share) < 16
        assert "cut short" in summary["warnings"][0]
