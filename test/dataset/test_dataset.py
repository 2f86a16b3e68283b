"""`praxis dataset`, judged by LeRobot's own reader and training step."""

import json
import shutil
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
from support.day import Day
from support.manifests import TASKS
from support.replay import praxis

from export_tools.checkpoint import Checkpoint
from export_tools.dataset.recordings import scan_recordings
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.control.episode import SETTLING_TICKS
from praxis_ros.outputs import MessageBuilder
from praxis_ros.outputs.received import ReceivedCommands
from praxis_ros.recording import recorder
from praxis_ros.recording.writer import make_message

CODEC_ERROR = 3.0  # of 255, a frame's mean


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
    (tmp_path / "._a.mcap").write_bytes(b"\0\5\26\7")  # as macOS leaves on a USB stick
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
    dataset = dataset_of(tmp_path / "dataset", day.close(), "--only", "all")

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


def chosen(*paths, only=None):
    """The numbers of the episodes that would be written, and what is said of the others."""
    sources, warnings = scan_recordings(paths, False, only)
    return [number for source in sources for number in source.episodes], " ".join(warnings)


def test_only_whole_wanted_episodes_are_kept_and_the_others_are_named(tmp_path):
    day = Day(tmp_path / "run.mcap", values={"dry_run": True})
    day.episode(8, mark="success").set({"dry_run": False})  # 1
    day.episode(8).episode(8, mark="success").episode(8, mark="failure")  # 2 to 4
    day.episode(8, by_person=3, mark="failure")  # 5
    day.set({"schedule.slowdown": 2}).episode(12, mark="success")  # 6
    day.set({"schedule.slowdown": 1, "dry_run": True}).episode(8, by_person=3)  # 7
    day.set({"dry_run": False})
    for mark in (None, "success"):  # 8 and 9, which the guard stops
        day.episode(8, stops=False)
        day.cell.now += 5 * 10**9
        day.run(2)
        if mark:
            day.call("mark", mark, episode=9)
    day.episode(8, stops=False).call("reset")  # 10, and 11 is cut
    day.run(8)
    path = day.close()
    kept, said = chosen(path)
    assert kept == [2, 3, 5, 9, 10]
    for text in ("1, 7 left out (a dry", "4 left out (marked", "6 left out (slow"):
        assert f"episode {text}" in said
    assert "8 left out (stopped by the guard" in said and "11 left out (cut" in said
    assert chosen(path, only="successes")[0] == [3, 9]
    assert chosen(path, only="interventions")[0] == [5]
    assert chosen(path, only="all")[0] == [2, 3, 4, 5, 6, 8, 9, 10]


@pytest.mark.parametrize("format_version", [2, 3])
def test_an_episode_that_the_size_limit_cut_is_left_out(tmp_path, format_version):
    day = Day(tmp_path / "run.mcap", values={"record_limit_mb": 1}, format_version=format_version)
    path = day.episode(8).episode(150, mark="success").close()
    assert chosen(path, only="all")[0] == [1]


def test_an_old_recording_keeps_the_episode_that_a_shutdown_ended(tmp_path):
    day = Day(tmp_path / "run.mcap", values={"record_limit_mb": 2048}, format_version=2)
    assert chosen(day.episode(8).episode(8, stops=False).close()) == ([1, 2], "")


def test_an_episode_across_files_is_written_whole_and_once(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(recorder, "FILE_BYTES", 200_000)
    day = Day(tmp_path / "run.mcap").episode(40, mark="success")
    day.close()
    files = sorted(tmp_path.glob("*.mcap"))
    assert len(files) > 2
    dataset = dataset_of(tmp_path / "dataset", *files, "--only", "successes")
    actions = np.float32([tick.action.values for tick in day.ticks if tick.action])
    assert np.array_equal(column(dataset, "action"), actions)
    files[1].unlink()
    assert "is damaged" in refused(tmp_path)


def test_a_copied_recording_enters_once_and_is_named(tmp_path):
    path = Day(tmp_path / "a.mcap").episode(8).episode(10).close()
    copy = shutil.copy(path, tmp_path / "b.mcap")
    other = Day(tmp_path / "c.mcap").episode(9).close()  # its header and its clock are the same
    said = f"{copy}: episode 1, 2 left out (already given in {path})."
    assert chosen(path, copy, other) == ([1, 2, 1], said)


def test_a_copy_that_is_cut_short_repeats_none_of_its_episodes(tmp_path):
    path, copy = Day(tmp_path / "a.mcap").episode(10).episode(60).close(), tmp_path / "b.mcap"
    copy.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    sources, _ = scan_recordings([copy, path], True, None)
    assert [list(source.episodes) for source in sources] == [[1], [2]]


def test_simulated_and_real_recordings_do_not_mix(tmp_path, refused):
    real = Day(tmp_path / "real.mcap").episode(8).close()
    old = Day(tmp_path / "old.mcap", format_version=2)
    old.header.notices = ["This policy is the demo's. Do not let it move a real arm."]
    days = [
        Day(tmp_path / f"{name}.mcap", values={name: True})
        for name in ("simulated_robot", "use_sim_time")
    ]
    simulated = [day.episode(8).close() for day in (old, *days)]
    assert chosen(*simulated)[0] == [1, 1, 1]
    for path in simulated:
        assert f"{path} of a simulated droid" in refused(real, path)


def take_over(tmp_path, rig, steps, values=None):
    """Each step is the person's commands, as offsets from the state by topic, and the arm's move.

    Returns the states and the actions of the dataset's frames.
    """
    day = Day(tmp_path / "run.mcap", rig, values=values).episode(8, stops=False)
    settings = day.cell.settings
    received = ReceivedCommands(settings, day.ticks[-1].action.values)
    day.cell.controller.tick = lambda now, reading: type(day.cell.controller).tick(
        day.cell.controller, now, reading, command=received.read(now, sent, reading.state)
    )
    day.call("take_over")
    for offsets, move in steps:
        state = day.cell.state
        sent = {
            item.topic: [item.message]
            for topic, offset in offsets.items()
            for arm in MessageBuilder(settings, make_message).arms
            for item in (arm.command(1, state + offset, state), *arm.grip(state + offset))
            if item.topic == topic
        }
        day.run(1)
        day.cell.state = state + move
    day.call("stop", "done")
    day.run(1)
    (source,), _ = scan_recordings([day.close()], False, None)
    frames = [frame for frame in source.samples() if frame.by_person]
    assert len(frames) == len(steps)
    return np.array([each.state for each in frames]), np.array([each.action for each in frames])


@pytest.mark.parametrize("rig", ["droid", "so101"])
def test_a_gripper_press_leaves_a_guided_move_a_move(tmp_path, rig):
    unit = np.eye({"droid": 7, "so101": 6}[rig])
    steps = [({"target_gripper": 2 * unit[-1]}, 0)] + [({}, 0.005 * unit[0])] * 10
    states, actions = take_over(tmp_path, rig, steps)
    assert np.array_equal(actions[:-1, :-1], states[1:, :-1])
    assert actions[:, -1] == pytest.approx(1)  # although an object keeps it from closing


def test_a_guided_arm_keeps_the_grip_that_the_policy_commanded(tmp_path):
    day = Day(tmp_path / "run.mcap")
    day.cell.state[6] = 0.9
    grip = day.episode(8, stops=False).ticks[-1].action.values[6]
    day.call("take_over")
    for closure in (0.7, 0.69, 0.71, 0.5, 0.5):  # on an object, and then opened by hand
        day.cell.state[6] = closure
        day.run(1)
    day.call("stop", "done")
    day.run(1)
    (source,), _ = scan_recordings([day.close()], False, None)
    grips = [frame.action[6] for frame in source.samples() if frame.by_person]
    assert grips == pytest.approx([grip, grip, 0.5, 0.5, 0.5])


def test_a_task_is_written_as_the_policy_read_it(tmp_path):
    day = Day(tmp_path / "run.mcap").episode(8, f"{TASKS[1]}\n").episode(8, " ")
    (source,), _ = scan_recordings([day.close()], False, None)
    assert [episode.task for episode in source.episodes.values()] == [TASKS[1], TASKS[0]]


def test_one_arm_is_commanded_while_the_other_is_guided(tmp_path):
    unit = np.eye(14)
    steps = [({"left/target": 0.02 * unit[0]}, 0.005 * (unit[0] + unit[7]))] * 10
    states, actions = take_over(tmp_path, "yam", steps)
    assert actions[:, 0] == pytest.approx(states[:, 0] + 0.02)
    assert np.array_equal(actions[:-1, 7:13], states[1:, 7:13])


@pytest.mark.parametrize("kind", ["pose", "twist"])
def test_an_arm_that_is_guided_after_the_commands_ceased_moves_on(tmp_path, kind):
    x, y = np.eye(7)[:2]
    steps = [({"target_pose": 0.02 * x}, 0.005 * x)] * 4 + [({}, 0.001 * x)] * 6
    steps += [({}, 0.005 * y)] * 10 + [({}, -0.005 * y)] * 10
    states, actions = take_over(tmp_path, "droid", steps, {"arm.command.type": kind})
    assert actions[:4, 0] == pytest.approx(states[:4, 0] + 0.02)
    assert np.array_equal(actions[10:-1, :6], states[11:, :6])


def test_a_command_that_a_blocked_arm_cannot_reach_stays_the_action(tmp_path):
    x = np.eye(7)[0]
    states, actions = take_over(tmp_path, "droid", [({"target_pose": 0.03 * x}, 0)] + [({}, 0)] * 9)
    assert actions[:, 0] == pytest.approx(states[:, 0] + 0.03)


def test_a_gripper_that_is_opened_by_hand_is_not_written_as_closed(tmp_path):
    grip = np.eye(6)[5]
    steps = [({"target_gripper": 2 * grip}, 0.2 * grip)] + [({}, -0.05 * grip)] * 4
    states, actions = take_over(tmp_path, "so101", steps)
    assert actions[0, 5] == 1 and np.array_equal(actions[1:-1, 5], states[2:, 5])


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
        day.call("stop", "done")
        day.run(1)
        words = ["dataset", day.close(), "--output", tmp_path / str(ticks)]
        printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
        peaks.append(int(printed.split()[-1]) / 1024)
    print(f"peak memory: {peaks} MiB")
    assert peaks[1] < peaks[0] + 50


@pytest.fixture
def refused(tmp_path, capsys):
    def run(*words):
        capsys.readouterr()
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
