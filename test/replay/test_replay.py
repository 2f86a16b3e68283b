import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rosbags.highlevel import AnyReader
from support import bags
from support.bags import START_NS, episode_messages, made_up_rows, write_bag
from support.episode import droid_ticks, play
from support.replay import ChecksumPolicy, actions_of, praxis, small_bundle, summary_of

from praxis_ros import Policy
from praxis_ros.bags import Bag
from praxis_ros.control import PERIOD

CONFIG = Path(__file__).parents[2] / "config"
FORMS = {
    "sqlite": ("sqlite3", "none", {}),
    "bgr8": ("mcap", "message", {"encoding": "bgr8"}),
    "padded bgra8": ("sqlite3", "file", {"encoding": "bgra8", "padding": 24}),
    "png": ("mcap", "none", {"encoding": "png"}),
    "shuffled joints": ("mcap", "file", {"shuffle": True}),
}

RECORDED = "/praxis/recorded"


@pytest.fixture
def bag(tmp_path):
    return write_bag(tmp_path / "bag", episode_messages(made_up_rows(100)))


def seconds(time_ns):
    return (time_ns - START_NS) / 1e9


def edited(tmp_path, edit, count=150):
    """A bag whose messages went through `edit(seconds, topic, message)`; False drops one."""
    messages = episode_messages(made_up_rows(count))
    kept = (item for item in messages if edit(seconds(item[0]), *item[1:]) is not False)
    return write_bag(tmp_path / "edited", kept)


def stops_of(output):
    return [(round(s["time"] - START_NS / 1e9, 1), s["cause"]) for s in summary_of(output)["stops"]]


@pytest.mark.slow
def test_the_real_episode_replays_to_the_actions_of_the_policy_fed_directly(
    tmp_path, data_dir, tiny_bundle
):
    bag = write_bag(tmp_path / "bag", episode_messages(bags.droid_rows(data_dir, 21 + 24 + 24)))
    script = (
        "import sys; sys.modules['rclpy'] = None; from praxis_ros.cli import main; sys.exit(main())"
    )
    options = ["--bundle", tiny_bundle, "--config", CONFIG / "synthetic.yaml", "--seed", "5"]
    command = [sys.executable, "-c", script, "replay", bag, *options, "--output", tmp_path / "one"]
    subprocess.run(command, check=True)
    summary, actions = summary_of(tmp_path / "one"), actions_of(tmp_path / "one")
    assert (summary["actions"], summary["chunks"], summary["stops"]) == (69, 3, [])
    assert summary["rate_hz"] == 15
    assert summary["torch_loaded"] is False

    # The bag holds joints and the direct feed the dataset's own poses, which agree within 4e-8 m.
    policy = Policy.load(tiny_bundle)
    direct = np.concatenate(play(policy, droid_ticks(data_dir), chunks=3, seed=5))
    assert policy.rig.errors(actions[:, 1:], direct).max() < 2e-5

    other = episode_messages(
        bags.droid_rows(data_dir, 69), encoding="bgra8", padding=8, shuffle=True
    )
    other = write_bag(tmp_path / "other", other, "sqlite3")
    assert praxis("replay", other, *options, "--output", tmp_path / "two") == 0
    assert (tmp_path / "two/actions.csv").read_bytes() == (
        tmp_path / "one/actions.csv"
    ).read_bytes()


def test_every_form_of_the_real_episode_gives_the_same_bytes(tmp_path, data_dir, replay):
    rows = bags.droid_rows(data_dir)
    options = ("--ignore-limits",)
    plain = replay(write_bag(tmp_path / "plain", episode_messages(rows)), *options)
    assert summary_of(plain)["actions"] == 361
    lines = (plain / "actions.csv").read_bytes().splitlines()
    for name, (storage, compression, form) in FORMS.items():
        count = 361 if name == "sqlite" else 75  # four chunks
        messages = episode_messages(rows[:count], **form)
        output = replay(write_bag(tmp_path / name, messages, storage, compression), *options)
        assert (output / "actions.csv").read_bytes().splitlines() == lines[: count + 1], name


def test_seed_and_task_decide_the_actions(bag, replay):
    runs = [(), (), ("--seed", 1), ("--set", "seed:=1"), ("--task", "Öffne die Tür")]
    same, again, seeded, set_seed, tasked = (actions_of(replay(bag, *run)) for run in runs)
    assert np.array_equal(same, again)
    assert np.array_equal(seeded, set_seed)
    assert not np.array_equal(same, seeded)
    assert not np.array_equal(same, tasked)


@pytest.mark.parametrize(
    ("mode", "latency", "pauses", "falls_back"),
    [("synchronous", 0, 0, False), ("synchronous", 1.3, 1, False), ("overlap", 0.6, 0, False),
     ("overlap", 1.3, 1, True)],
)  # fmt: skip
def test_latency_shows_how_a_slower_computer_would_play(
    bag, replay, mode, latency, pauses, falls_back
):
    output = replay(bag, "--latency", latency, "--set", f"schedule.mode={mode}")
    times = actions_of(output)[:, 0] - START_NS / 1e9
    assert latency <= times[0] + 1e-6 < latency + 1 / 15
    assert (np.diff(times) > 0.1).sum() == pauses
    assert bool(summary_of(output)["overlap_fallback"]) == falls_back


def test_each_fault_is_recorded_and_none_hides_the_next(tmp_path, replay):
    def edit(time, topic, message):
        if topic == "/joint_states" and 5 <= time < 5.1:
            message.position[2] = np.nan
        if topic == "/exterior/image_raw" and 8 <= time < 8.3:
            message.encoding = "16UC1"
        return not (topic == "/wrist/image_raw" and 2 <= time < 3)

    output = replay(edited(tmp_path, edit))
    assert stops_of(output) == [(2.3, "stale_input"), (5.0, "not_finite"), (8.0, "bad_input")]
    assert summary_of(output)["episodes"] == 4
    times = actions_of(output)[:, 0] - START_NS / 1e9
    assert not ((times > 2.25) & (times < 2.99)).any()
    assert times[-1] > 9.9


def test_a_limit_stops_each_episode_unless_limits_are_ignored(bag, replay):
    slow = ("--set", "guard.max_speed=0.001")
    assert set(summary_of(replay(bag, *slow))["stop_counts"]) == {"speed"}
    lifted = summary_of(replay(bag, *slow, "--ignore-limits"))
    assert (lifted["actions"], lifted["stops"]) == (100, [])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_recorded_stop_request_holds_until_it_is_released(tmp_path, replay, is_damaged):
    false, true = (bags.build("std_msgs/msg/Bool", data=on) for on in (False, True))
    presses = [
        (START_NS + time * 10**9, "/praxis/stop_request", message)
        for time, message in ((0, false), (1, bags.text("x") if is_damaged else true), (3, false))
    ]
    output = replay(write_bag(tmp_path / "bag", [*episode_messages(made_up_rows(60)), *presses]))
    assert stops_of(output) == [(1.0, "stop_topic")]
    assert 29 <= summary_of(output)["actions"] <= 30


def test_a_tick_takes_the_newest_frame_of_a_fast_camera(tmp_path, replay):
    rows = list(made_up_rows(88, size=(180, 320)))
    slow = replay(write_bag(tmp_path / "slow", episode_messages(rows[::2])))
    for storage in ("mcap", "sqlite3"):
        fast = write_bag(tmp_path / storage, episode_messages(rows[:-1], hz=30), storage)
        assert np.array_equal(actions_of(replay(fast)), actions_of(slow))


def test_joints_split_over_messages_of_one_size_all_arrive(tmp_path, bag, replay):
    def split():
        for time, topic, message in episode_messages(made_up_rows(100)):
            if topic != "/joint_states":
                yield time, topic, message
                continue
            for offset in (0.005, 0.0):  # the second round replaces the first
                for name, position in zip(message.name, message.position, strict=True):
                    yield time, topic, bags.joint_state([name], [position + offset], time)

    parts = write_bag(tmp_path / "parts", split())
    assert np.array_equal(actions_of(replay(parts)), actions_of(replay(bag)))


def test_a_message_with_only_velocities_hides_no_positions(tmp_path, bag, replay):
    def with_velocities():
        for time, topic, message in episode_messages(made_up_rows(100)):
            yield time, topic, message
            if topic == "/joint_states":
                message.position, message.velocity = message.velocity, message.position
                yield time, topic, message

    mixed = write_bag(tmp_path / "mixed", with_velocities())
    assert np.array_equal(actions_of(replay(mixed)), actions_of(replay(bag)))


def test_progress_stays_out_of_a_log(bag, replay, capsys):
    replay(bag)
    assert "%|" not in capsys.readouterr().err


def test_a_year_without_messages_is_skipped(tmp_path, replay):
    year = 365 * 86400 * 10**9
    later = list(episode_messages(made_up_rows(30)))
    for _, _, message in later:
        message.header.stamp.sec += year // 10**9
    messages = [*episode_messages(made_up_rows(30)), *((t + year, *rest) for t, *rest in later)]
    summary = summary_of(replay(write_bag(tmp_path / "bag", messages)))
    assert summary["episodes"] == 2
    assert summary["ticks"] < 200


def test_a_simulators_bag_follows_its_own_clock(tmp_path, replay, capsys):
    def recorded_on_the_wall_clock():
        for time, topic, message in episode_messages(made_up_rows(40)):
            wall = 2 * time - START_NS + 10**15  # half speed, and days apart
            clock = bags.build("rosgraph_msgs/msg/Clock", clock=message.header.stamp)
            yield from ((wall, "/clock", clock), (wall, topic, message))

    bag = write_bag(tmp_path / "bag", recorded_on_the_wall_clock())
    replay(bag, status=2)
    assert "use_sim_time" in capsys.readouterr().err
    assert summary_of(replay(bag, "--set", "use_sim_time=true"))["actions"] == 40


def test_the_outputs_are_a_bag_of_the_nodes_own_messages(bag, replay):
    output = replay(bag)
    with AnyReader([output / "outputs.mcap"]) as reader:
        messages = [
            (link.topic, time, reader.deserialize(data, link.msgtype))
            for link, time, data in reader.messages()
        ]
    poses = [
        (time, m.pose.position) for topic, time, m in messages if topic == RECORDED + "/target_pose"
    ]
    assert [time for time, _ in poses] == [START_NS + n * PERIOD for n in range(100)]
    np.testing.assert_allclose([(p.x, p.y, p.z) for _, p in poses], actions_of(output)[:, 1:4])
    plans = [len(m.poses) for topic, _, m in messages if topic == RECORDED + "/praxis/plan"]
    assert plans == [21, 24, 24, 24, 24]
    ticks = [json.loads(m.data) for topic, _, m in messages if topic == "/praxis/tick"]
    assert [tick["seed"] for tick in ticks if "seed" in tick] == [0, 1, 2, 3, 4]


def test_a_bag_cut_short_replays_its_whole_part_and_says_so(bag, replay, capsys):
    whole = actions_of(replay(bag))
    (bag / "metadata.yaml").unlink()
    (bag / "bag.mcap").write_bytes((bag / "bag.mcap").read_bytes()[:200_000])
    before = bags.fingerprint(bag)
    output = replay(bag)
    assert "cut short" in capsys.readouterr().err
    assert "cut short" in " ".join(summary_of(output)["warnings"])
    assert "cut short" in (output / "report.html").read_text()
    part = actions_of(output)
    assert 40 < len(part) < 100
    assert np.array_equal(part[:40], whole[:40])
    assert bags.fingerprint(bag) == before


def test_a_missing_topic_lists_those_of_the_right_type(tmp_path, replay, capsys):
    messages = episode_messages(made_up_rows(30))
    bag = write_bag(tmp_path / "bag", ((t, f"/cell{topic}", m) for t, topic, m in messages))
    replay(bag, status=2)
    message = capsys.readouterr().err
    assert "no topic /wrist/image_raw. Set cameras.wrist.topic" in message
    assert "are /cell/wrist/image_raw, /cell/exterior/image_raw." in message
    assert "are /cell/joint_states." in message
    output = replay(bag, "--namespace", "cell")
    assert Bag(output / "outputs.mcap").topics[RECORDED + "/cell/target_pose"].count == 30


def test_every_real_bag_gives_one_clear_message(data_dir, replay, capsys):
    root = data_dir / "bags"
    paths = [path for path in root.rglob("*") if "LICENSE" not in path.name]
    assert len(paths) > 30
    for path in paths:
        replay(path, status=2)
        message = capsys.readouterr().err
        assert message.startswith("praxis replay: ")
        assert path.name in message
    test = "/test/sensor_msgs"
    for camera, complaint in (("image", "640x480"), ("compressed_image", "not a whole JPEG")):
        options = ["--set", f"arm.joint_topics={test}/joint_state"]
        other = {"image": "compressed_image", "compressed_image": "image"}[camera]
        options += ["--set", f"cameras.exterior.topic={test}/{camera}"]
        options += ["--set", f"cameras.wrist.topic={test}/{other}"]
        replay(root / "rosbags-rs/test_bag_mcap", *options, status=2)
        assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--task", "juggle"), "has no task 'juggle'"),
        (("--set", "guard.max_sped=1"), "Did you mean guard.max_speed?"),
        (("--set", "fast"), "--set takes NAME=VALUE"),
        (("--set", "arm.workspace_min=[1,"), "needs a list"),
        (("--set", "arm.gripper.joint=claw"), "nothing has arrived for claw"),
        (("--config", CONFIG / "yam.yaml"), "the bundle is for droid"),
        (("--config", "absent.yaml"), "cannot read the config"),
    ],
)
def test_a_mistake_gives_one_message_and_no_output(bag, replay, capsys, options, complaint):
    replay(bag, *options, status=2)
    assert complaint in capsys.readouterr().err


def test_results_and_bags_are_never_written_over(bag, bundle, replay, capsys):
    output = replay(bag)
    before = bags.fingerprint(bag.parent)
    for target, complaint in ((output, "already holds"), (bag / "results", "inside the bag")):
        assert praxis("replay", bag, "--bundle", bundle.path, "--output", target) == 2
        assert complaint in capsys.readouterr().err
    replay(output / "outputs.mcap", status=2)
    assert "Give the bag it was made from" in capsys.readouterr().err
    assert bags.fingerprint(bag.parent) == before


def test_an_interrupted_replay_leaves_nothing(tmp_path, bag, bundle, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(ChecksumPolicy, "predict", interrupt)
    assert praxis("replay", bag, "--bundle", bundle.path, "--output", tmp_path / "a/b") == 130
    assert not (tmp_path / "a").exists()


def test_a_terminated_replay_leaves_nothing(tmp_path, bag, bundle, monkeypatch):
    def terminate(self):
        assert signal.getsignal(signal.SIGTERM) is not before
        signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(ChecksumPolicy, "predict", terminate)
    with pytest.raises(SystemExit, match="143"):
        praxis("replay", bag, "--bundle", bundle.path, "--output", tmp_path / "a/b")
    assert not (tmp_path / "a").exists()
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_joint_space_rig_replays_with_its_own_config(tmp_path, data_dir, bundle):
    def messages():
        urdf = (data_dir / "urdf/so101/so101_new_calib.urdf").read_text()
        yield START_NS, "/robot_description", bags.text(urdf)
        names = [
            "shoulder_pan",
            "shoulder_lift",
            "elbow_flex",
            "wrist_flex",
            "wrist_roll",
            "gripper",
        ]
        for time, topic, message in episode_messages(made_up_rows(50)):
            if topic == "/joint_states":
                message = bags.joint_state(names, message.position[:6] / 5, time)
            yield time, topic, message

    so101, output = small_bundle(tmp_path / "so101", "so101").path, tmp_path / "output"
    options = ["--bundle", so101, "--config", CONFIG / "so101.yaml", "--output", output]
    assert praxis("replay", write_bag(tmp_path / "bag", messages()), *options) == 0
    assert actions_of(output).shape == (50, 7)
    assert (
        Bag(output / "outputs.mcap")
        .topics[RECORDED + "/forward_position_controller/commands"]
        .count
        == 50
    )
    assert '"axes":["x","y","z"]' in (output / "report.html").read_text()
