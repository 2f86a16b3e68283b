import dataclasses

import numpy as np
from support import bags
from support.bags import episode_messages, made_up_rows, write_bag
from support.manifests import policy_settings

from praxis_ros.bags import Bag
from praxis_ros.policy.canvas import Canvas
from praxis_ros.replay.sources import BagSource, resolver, with_tiles
from praxis_ros.settings import make_settings

POLICY = policy_settings(tile_height=32, tile_width=64)
ENCODINGS = ("rgb8", "bgr8", "bgra8", "png", "jpeg")


def troubled_messages(count):
    """Images of every form and size; some frozen, damaged, overtaken, too wide or missing."""
    random, last = np.random.default_rng(0), {}
    for now, topic, message in episode_messages(made_up_rows(count)):
        if topic != "/joint_states":
            trouble = random.choice(["frozen", "damaged", "late", "wide", "missing", *[""] * 8])
            size = (1, 8200) if trouble == "wide" else random.choice([(90, 160), (32, 64), (7, 9)])
            pixels = random.integers(0, 256, (*size, 3), np.uint8)
            message = bags.image(pixels, now, random.choice(ENCODINGS), random.choice([0, 8]))
            if trouble == "frozen" and topic in last:
                message = dataclasses.replace(last[topic], header=bags.header(now))
            elif trouble == "damaged":
                message.data = message.data[:-80]
            elif trouble == "late":
                message.header = bags.header(now - 10**9)
            elif trouble == "missing":
                continue
            last[topic] = message
        yield now, topic, message


def source_of(bag):
    return BagSource(Bag(bag), make_settings({}), POLICY.views, resolver(""))


def test_tiling_changes_nothing_in_a_reading_but_the_size_of_its_frames(tmp_path):
    bag, canvas = write_bag(tmp_path / "bag", troubled_messages(150)), Canvas(POLICY)
    plain, problems = source_of(bag).tick_inputs(), 0
    for found, expected in zip(
        with_tiles(source_of(bag).tick_inputs(), POLICY), plain, strict=True
    ):
        one, other = found.reading, expected.reading
        assert (found.time, one.streams, one.problem) == (
            expected.time,
            other.streams,
            other.problem,
        )
        assert one.frames.keys() == other.frames.keys()
        for view, frame in other.frames.items():
            tile = frame if frame.shape[1] == 8200 else canvas.tile(frame)
            np.testing.assert_array_equal(one.frames[view], tile, strict=True)
        problems += one.problem is not None
    assert problems > 5
