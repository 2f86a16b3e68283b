"""`praxis dataset`, judged by LeRobot's own reader and training step."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.praxis.configuration_praxis import BIMANUAL_CAMERA_KEYS, SO101_JOINT_NAMES
from lerobot.policies.praxis.praxis_core import so101
from lerobot.policies.praxis.processor_praxis import make_praxis_pre_post_processors
from support.cell import Cell, cell_settings
from support.manifests import TASKS, policy_settings, write_bundle
from support.replay import ChecksumPolicy, praxis

from export_tools.checkpoint import Checkpoint
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.control import LocalInference
from praxis_ros.control.controller import SETTLING_TICKS
from praxis_ros.control.events import Event
from praxis_ros.inference.endpoint import Description
from praxis_ros.recording import recorder

TILE = (64, 128)  # the tiny checkpoint's
CODEC_ERROR = 3.0  # of 255, a frame's mean


def picture(number, size=TILE):
    """Smooth, and far from the pictures of the ticks and the views next to it."""
    rows, columns = np.indices(size)
    phase = columns[..., None] / 20 + rows[..., None] / 15 + 0.7 * number + [0, 1, 2]
    return (128 + 90 * np.sin(phase)).astype(np.uint8)


class Day:
    """A recorded cell, and what was really seen and done in it."""

    def __init__(self, path, rig="droid", size=TILE):
        policy = policy_settings(rig, tile_height=size[0], tile_width=size[1])
        bundle = write_bundle(path.with_suffix(".bundle"), policy=policy)
        self.cell = Cell(cell_settings(rig), inference=LocalInference(ChecksumPolicy(bundle), 0.2))
        self.path, self.ticks = path, []
        self._recorder = recorder.Recorder(path, self.cell.settings, Description.of(bundle))
        self.command = None  # a person's
        read, tick = self.cell.inputs.read, self.cell.controller.tick
        self.cell.controller.tick = lambda now, reading: tick(now, reading, command=self.command)

        def with_pictures(now):
            number = len(self.ticks)
            views = {view: picture(number + 4 * n, size) for n, view in enumerate(policy.views)}
            return dataclasses.replace(read(now), frames=views)

        self.cell.inputs.read = with_pictures

    def call(self, *words, **more):
        event = Event(*words, **more)
        self.cell.controller.apply(event)
        self._recorder.add_event(event)

    def run(self, count):
        for _ in range(count):
            self.ticks.append(self.cell.tick())
            self._recorder.add_tick(self.ticks[-1], self.cell.controller.task)

    def episode(self, ticks, task=TASKS[0]):
        self.call("set_task", task)
        self.call("start", "inf")
        self.run(ticks)
        self.call("stop", "done")
        self.run(2)
        return self

    def close(self):
        self._recorder.close()
        return self.path


def dataset_of(folder, *words):
    assert praxis("dataset", *words, "--output", folder) == 0
    assert sorted(path.name for path in folder.iterdir()) == ["data", "meta", "videos"]
    return LeRobotDataset("local/test", folder, video_backend="pyav")


def column(dataset, name):
    return np.array([np.asarray(value) for value in dataset.hf_dataset[name]])


def frame_error(item, view, tile):
    stored = 255 * item[f"observation.images.{view}"].permute(1, 2, 0).numpy()
    return np.abs(stored - tile).mean()


@pytest.mark.parametrize("rig", ["droid", "yam", "so101"])
def test_lerobot_reads_back_the_frames_states_actions_and_tasks(tmp_path, rig, capfd):
    days = [Day(tmp_path / name, rig) for name in ("a.mcap", "b.mcap")]
    days[0].episode(32).episode(12, TASKS[1]).episode(2)  # the last never moves
    days[1].episode(10)
    paths = [day.close() for day in days]
    dataset = dataset_of(tmp_path / "dataset", tmp_path, paths[0])  # named twice, written once
    console = capfd.readouterr()
    assert "a.mcap: episode 3 left out" in console.err
    assert all(line.startswith("warning: ") for line in console.err.splitlines())

    played = [tick for day in days for tick in day.ticks if tick.action]
    lengths = [26, 9, 7]  # without the waits for a chunk
    assert (dataset.fps, list(dataset.meta.episodes["length"])) == (15, lengths)
    tasks = np.repeat([TASKS[0], TASKS[1], TASKS[0]], lengths)
    for index, (tick, task) in enumerate(zip(played, tasks, strict=True)):
        item = dataset[index]
        assert (item["task"], item["success"], item["intervention"]) == (task, -1, False)
        for name, row in (
            ("action", tick.action.values),
            ("observation.state", tick.reading.state),
        ):
            if rig == "so101":
                assert so101.lerobot_to_model(item[name], so101.GripRange()) == pytest.approx(
                    row, abs=1e-6
                )
            else:
                assert np.array_equal(item[name], row.astype(np.float32))
        for view, tile in tick.reading.frames.items():
            assert frame_error(item, view, tile) < CODEC_ERROR
    assert frame_error(dataset[1], view, played[0].reading.frames[view]) > 10 * CODEC_ERROR
    if rig == "yam":
        assert tuple(dataset.meta.camera_keys) == BIMANUAL_CAMERA_KEYS
    if rig == "so101":
        assert tuple(dataset.features["action"]["names"]) == SO101_JOINT_NAMES


def test_a_takeover_and_the_marks_are_in_the_dataset(tmp_path):
    day = Day(tmp_path / "run.mcap")
    day.call("start", "inf")
    day.run(10)
    day.call("take_over")
    for _ in range(3):  # guided by hand
        day.cell.state[0] += 0.01
        day.run(1)
    commands = day.cell.state + 0.01 * np.outer([1, 2, 3, 4] + [4] * SETTLING_TICKS, np.eye(7)[1])
    for number, command in enumerate(commands):
        if number == 4:
            day.call("hand_back")
        day.command = command
        day.run(1)
        day.cell.state = command.copy()
    day.run(8)
    day.call("stop", "done")
    day.run(2)
    day.episode(8).episode(8)
    for episode, mark in ((1, "failure"), (2, "failure"), (1, "success"), (9, "success")):
        day.call("mark", mark, episode=episode)
    day.run(1)
    dataset = dataset_of(tmp_path / "dataset", day.close())

    assert column(dataset, "intervention").tolist() == [0] * 7 + [1] * 12 + [0] * (5 + 5 + 5)
    assert column(dataset, "success").tolist() == [1] * 24 + [0] * 5 + [-1] * 5
    assert np.flatnonzero(column(dataset, "next.success")).tolist() == [23]
    actions, states = column(dataset, "action"), column(dataset, "observation.state")
    assert np.array_equal(actions[7:10], states[8:11])  # guided by hand
    assert not np.array_equal(actions[7:9], states[7:9])
    np.testing.assert_allclose(actions[10:19], commands, atol=1e-6)
    assert frame_error(dataset[12], "wrist", day.ticks[15].reading.frames["wrist"]) < CODEC_ERROR
    first = json.loads((tmp_path / "dataset/meta/praxis.json").read_text())["episodes"][0]
    assert first.items() >= {"recording": "run.mcap", "number": 1, "frames_by_person": 12}.items()


def test_praxis_1s_training_step_takes_a_batch(tmp_path, tiny_checkpoint):
    dataset = dataset_of(tmp_path / "dataset", Day(tmp_path / "run.mcap").episode(115).close())
    policy = LeRobotPolicy(Checkpoint.open(tiny_checkpoint), TASKS[0], streamed=False).policy
    policy.train_counter = type(policy.train_counter)()  # the reference leaves it unallocated
    policy.requires_grad_(True).train()
    config = policy.config
    assert len(dataset) > config.drop_n_last_frames
    windows = LeRobotDataset(
        "local/test",
        dataset.root,
        delta_timestamps=resolve_delta_timestamps(config, dataset.meta),
        video_backend="pyav",
    )
    preprocess, _ = make_praxis_pre_post_processors(config, dataset.meta.stats)
    batch = preprocess(next(iter(torch.utils.data.DataLoader(windows, batch_size=1))))
    head = policy.model.action_expert.head.weight
    before = head.detach().clone()
    optimizer = config.get_optimizer_preset().build(policy.get_optim_params())
    loss, metrics = policy.forward(batch)
    loss.backward()
    optimizer.step()
    assert torch.isfinite(loss) and metrics["loss_action"] > 0 and metrics["loss_video"] > 0
    assert not torch.equal(head, before)


@pytest.mark.slow
def test_ten_times_the_recording_takes_the_same_memory(tmp_path, monkeypatch):
    for limit in ("MAX_WAITING_FRAME_BYTES", "MAX_WAITING_TICKS", "CLOSE_SECONDS"):
        monkeypatch.setattr(recorder, limit, 10**9)  # these ticks come faster than a disk's
    script = (
        "import sys; from praxis_ros.cli import main; assert main() == 0; "
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    peaks = []
    for ticks in (150, 1500):  # the longer one's tiles would take 700 MB
        day = Day(tmp_path / f"{ticks}.mcap", size=(224, 416))
        day.call("start", "inf")
        for _ in range(ticks):
            day.run(1)
            day.ticks[-1] = None
        words = ["dataset", day.close(), "--output", tmp_path / str(ticks)]
        printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
        peaks.append(int(printed.split()[-1]) / 1024)
    print(f"peak memory: {peaks} MiB")
    assert peaks[1] < peaks[0] + 50


@pytest.fixture
def refused(tmp_path, capsys):
    def run(*words):
        assert praxis("dataset", *words, "--output", tmp_path / "new/dataset") == 2
        assert not (tmp_path / "new").exists()
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


def test_a_recording_that_is_cut_short_is_refused_or_gives_its_whole_episodes(tmp_path, refused):
    path = Day(tmp_path / "run.mcap").episode(10).episode(60).close()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert "--skip-damaged" in refused(path)
    assert len(dataset_of(tmp_path / "dataset", path, "--skip-damaged")) == 7


def test_an_episode_that_lost_frames_is_refused_or_left_out(tmp_path, refused, monkeypatch):
    day = Day(tmp_path / "run.mcap").episode(10)
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "MAX_WAITING_FRAME_BYTES", -1)
        day.episode(10)
    path = day.episode(12).close()
    assert "lost frames of episode 2" in refused(path)
    assert len(dataset_of(tmp_path / "dataset", path, "--skip-damaged")) == 7 + 9


def test_each_mistake_gets_one_message_and_writes_nothing(tmp_path, refused):
    good = Day(tmp_path / "good.mcap").episode(10).close()
    idle = Day(tmp_path / "idle.mcap")
    idle.run(5)
    assert "no frames to write" in refused(idle.close())
    assert "Make a dataset of each" in refused(
        good, Day(tmp_path / "y.mcap", "yam").episode(9).close()
    )
    assert "absent.mcap" in refused(good, tmp_path / "absent.mcap")
    assert "holds no .mcap file" in refused(tmp_path / "good.bundle")
    (tmp_path / "text.mcap").write_text("hello")
    assert "text.mcap" in refused(tmp_path / "text.mcap")


def test_an_output_is_never_written_over_or_left_half_written(
    tmp_path, refused, monkeypatch, capsys
):
    path = Day(tmp_path / "run.mcap").episode(10).episode(10).close()
    for taken in (tmp_path, path):
        assert praxis("dataset", path, "--output", taken) == 2
        assert "Choose another --output" in capsys.readouterr().err
    add_frame = LeRobotDataset.add_frame

    def fill_the_disk(self, frame):
        add_frame(self, frame)
        if self.meta.total_episodes:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(LeRobotDataset, "add_frame", fill_the_disk)
    assert "No space left" in refused(path)
