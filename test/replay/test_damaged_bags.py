"""Whatever has happened to a bag's bytes, a command ends with a status and never a traceback."""

import contextlib
import random

import pytest
from support import bags
from support.cell import Cell, cell_settings
from support.replay import ChecksumPolicy, praxis

from export_tools.dataset.recordings import scan_recordings
from praxis_ros.bags import Bag
from praxis_ros.control import LocalInference
from praxis_ros.control.events import Event
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.recording.recorder import Recorder
from praxis_ros.report import report_recording

FORMATS = [
    *(("mcap", compression) for compression in ("none", "storage", "file", "message")),
    *(("sqlite3", compression) for compression in ("none", "file", "message")),
    *(("ros1", compression) for compression in (None, "BZ2", "LZ4")),
]


def damaged_copies(file, seeds):
    """Rewrites the file for each seed: with flipped bits, cut short, or with a run of zeros."""
    intact = file.read_bytes()
    for seed in seeds:
        dice, data = random.Random(seed), bytearray(intact)
        # Headers and indexes are small, and lie at the two ends.
        places = dice.choice([range(len(data)), range(len(data))[:600], range(len(data))[-1500:]])
        start = dice.choice(places)
        if seed % 4 == 0:
            del data[start:]
        elif seed % 4 == 1:
            count = len(data[start : start + dice.choice([4, 64, 4096])])
            data[start : start + count] = bytes(count)
        else:
            for _ in range(dice.choice([1, 4, 30])):
                data[dice.choice(places)] ^= 1 << dice.randrange(8)
        file.write_bytes(data)
        yield seed


def write(folder, storage, compression, ticks=8):
    messages = bags.episode_messages(bags.made_up_rows(ticks, size=(4, 8)))
    if storage == "ros1":
        return bags.write_ros1_bag(folder / "old.bag", messages, compression)
    return Bag(bags.write_bag(folder / "bag", messages, storage, compression)).files[0]


def play(file, bundle, output):
    """The statuses of a replay and a comparison."""
    words = [file, "--bundle", bundle.path, "--output"]
    return {
        praxis("replay", *words, output / "replay"),
        praxis("compare", *words, output / "compare", "--against", bundle.path),
    }


@pytest.mark.parametrize(("storage", "compression"), FORMATS)
def test_the_reader_gives_messages_or_a_clear_error(tmp_path, storage, compression):
    file, readable = write(tmp_path, storage, compression), 0
    for _ in damaged_copies(file, range(120)):
        try:
            bag = Bag(file)
            readable += bool(list(bag.messages(bag.topics)))
        except PraxisError as error:
            assert file.name in str(error)
    assert readable


@pytest.mark.parametrize("storage", ["mcap", "sqlite3", "ros1"])
def test_every_command_survives_a_damaged_bag(tmp_path, bundle, storage):
    file, statuses = write(tmp_path, storage, None if storage == "ros1" else "none"), set()
    for seed in damaged_copies(file, range(12)):
        (output := tmp_path / str(seed)).mkdir()
        statuses |= play(file, bundle, output)
        words = ["--canvas", output / "canvas.png", "--draft", output / "draft.yaml"]
        statuses.add(praxis("doctor", "--bag", file, *words))
    assert {0, 2} <= statuses <= {0, 1, 2}


def test_every_command_survives_a_damaged_recording(tmp_path, bundle):
    cell = Cell(cell_settings(), inference=LocalInference(ChecksumPolicy(bundle), 0.1))
    file, statuses = tmp_path / "run.mcap", set()
    recorder = Recorder(file, cell.settings, Description.of(bundle))
    for event in [Event("start", "inf"), Event("stop", "done")] * 2:
        cell.controller.apply(event)
        recorder.add_event(event)
        for _ in range(6):
            recorder.add_tick(cell.tick(), "")
    recorder.close()
    for seed in damaged_copies(file, range(16)):
        (output := tmp_path / str(seed)).mkdir()
        statuses |= play(file, bundle, output)
        with contextlib.suppress(PraxisError):
            report_recording(file, output / "report.html")
        with contextlib.suppress(PraxisError):
            (source,), _ = scan_recordings([file], True, None)
            assert len(list(source.samples())) == 4 * len(source.episodes)
    assert {0, 2} <= statuses <= {0, 1, 2}
