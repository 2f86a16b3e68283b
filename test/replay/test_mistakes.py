"""No path, number, topic type or damaged bag ends in a traceback, and no result is replaced."""

import os
import random
import shutil

import pytest
from support import bags
from support.bags import START_NS, episode_messages, made_up_rows, write_bag
from support.replay import praxis, summary_of

from praxis_ros.bags import Bag
from praxis_ros.doctor import command
from praxis_ros.errors import PraxisError
from praxis_ros.replay.output import staged


@pytest.fixture(autouse=True)
def quick_and_tidy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(command, "check_machine", lambda bundle, is_client: ())


def messages():
    return episode_messages(made_up_rows(3, size=(4, 8)))


@pytest.fixture
def bag(tmp_path):
    return write_bag(tmp_path / "bag", messages())


def status_of(*words):
    """Any exception fails the test."""
    try:
        return praxis(*words)
    except SystemExit as error:  # argparse's refusal
        return error.code


def through_every_reader(bag, bundle, name):
    status_of("doctor", "--bag", bag, "--draft", f"{name}.yaml")
    status_of("doctor", "--bag", bag)
    return status_of("replay", bag, "--bundle", bundle.path, "--output", f"{name}-out")


def test_two_runs_cannot_share_an_output(tmp_path, bag, bundle, capsys):
    words = ("replay", bag, "--bundle", bundle.path, "--output", tmp_path / "out")
    with staged(tmp_path / "out", (), Bag(bag)):
        assert praxis(*words) == 2
    assert "another run is writing" in capsys.readouterr().err
    assert praxis(*words) == 0


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path, bag):
    theirs = tmp_path / "out" / "a"
    with pytest.raises(PraxisError, match="already holds"):  # noqa: SIM117
        with staged(theirs.parent, ["a"], Bag(bag)) as folder:
            (folder / "a").write_text("ours"), theirs.write_text("theirs")
    assert theirs.read_text() == "theirs"


def test_replay_passes_on_the_settings_warnings(bag, replay):
    output = replay(bag, "--set", "arm.workspace_max=[90, 80, 110]")
    assert "centimetres" in summary_of(output)["warnings"][0]


def test_unusual_paths_give_a_result_or_one_error(tmp_path, bag, bundle):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "file").write_text("text")
    odd = ["~nobody-here/x", "loop", "dangling", "file/x", "x" * 300, os.fsdecode(b"caf\xe9/x")]
    run = ["--bundle", bundle.path, "--output", "out"]
    for path in odd:
        for words in (
            ["inspect", path],
            ["replay", path, *run],
            ["replay", bag, *run, "--config", path],
            ["replay", bag, *run, "--set=arm.pose.source=urdf", "--set", f"arm.pose.urdf={path}"],
            ["compare", bag, *run, "--against", path],
            ["doctor", "--bundle", path],
        ):
            assert status_of(*words) == 2, words
        for flag in ("--canvas", "--draft"):
            assert status_of("doctor", "--bag", bag, flag, path) in (0, 2)
        assert status_of("replay", bag, *run, "--output", path) in (0, 2)


@pytest.mark.parametrize("number", ["1e300", "nan", "1e-300", "86400", "9" * 400, "1,5"], ids=len)
def test_unusual_numbers_give_a_result_or_one_error(bag, bundle, number):
    for name, flag in enumerate(("--latency=", "--seed=", "--set=seed=", "--namespace=")):
        words = ("replay", bag, "--bundle", bundle.path, "--output", name, flag + number)
        assert status_of(*words) in (0, 2)
    assert status_of("doctor", "--bag", bag, "--seconds", number) in (0, 1, 2)


def test_a_bag_from_after_2038_is_refused(tmp_path, replay, capsys):
    late = ((time + 20 * 365 * 86400 * 10**9, *rest) for time, *rest in messages())
    replay(write_bag(tmp_path / "late", late), "--set", "guard.use_stamps=false", status=2)
    assert "after 2038" in capsys.readouterr().err


@pytest.mark.parametrize(
    "topic", ["/joint_states", "/wrist/image_raw", "/praxis/stop_request", "/praxis/run"]
)
def test_a_wrong_type_on_a_topic_is_refused(tmp_path, bundle, topic):
    for name, other in enumerate((bags.text("{}"), bags.header(START_NS))):
        kept = [message for message in messages() if message[1] != topic]
        bag = write_bag(tmp_path / f"bag{name}", [(START_NS, topic, other), *kept])
        assert through_every_reader(bag, bundle, name) == 2


def test_a_damaged_topic_that_the_config_does_not_name_is_no_error(tmp_path):
    other = [(START_NS, "/hand", bags.joint_state(["a"], [0], START_NS)), *messages()]
    other.append((other[-1][0], "/hand", bags.text("")))
    assert praxis("doctor", "--bag", write_bag(tmp_path / "bag", other)) == 0


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_random_damage_gives_a_result_or_one_error(tmp_path, bundle, storage):
    whole = write_bag(tmp_path / "whole", messages(), storage)
    statuses = set()
    for seed in range(int(os.environ.get("PRAXIS_DAMAGE_RUNS", "15"))):
        chance, bag = random.Random(seed), shutil.copytree(whole, tmp_path / f"bag{seed}")
        for file in sorted(bag.iterdir()):
            data = bytearray(file.read_bytes())
            used = [index for index, byte in enumerate(data) if byte]
            for index in chance.sample(used, chance.choice((1, 4, 30))):
                data[index : index + 2] = chance.randbytes(2)
            file.write_bytes(data[: chance.choice((len(data), len(data), chance.choice(used)))])
        statuses.add(through_every_reader(bag, bundle, seed))
    assert statuses == {0, 2}
