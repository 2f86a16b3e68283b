"""Which ticks reach the network, whatever is done ahead."""

import random
import zlib

import numpy as np
import pytest
from msgspec.structs import replace
from support.manifests import policy_settings

from praxis_ros import PraxisError
from praxis_ros.policy.player import Player


class Network:
    """A canvas is a tick's number. The actions are a digest of everything that was given.

    As in a workspace, a plan and what the groups carry over destroy each other.
    """

    def __init__(self, clips):
        self.clips, self.latents, self.carried, self.planned = clips, {}, None, None
        self.encoded = self.plans = 0

    def can_continue_with(self, group):
        return self.carried is not None

    def can_finish(self, depth):
        return self.planned is not None

    def encodes_clips(self, depth):
        return self.clips

    def encode_clip(self, depth, canvases):
        self.latents |= {n: tuple(canvases[: 4 * n + 1]) for n in range(6 * depth)}
        self.carried = self.planned = None
        self.encoded += len(canvases)

    def encode_group(self, group, canvases):
        assert len(canvases) == (4 if group else 1)
        self.latents[group] = self.carried = (*(self.carried if group else ()), *canvases)
        self.planned = None
        self.encoded += len(canvases)

    def plan(self, depth, video_noise):
        latents = [self.latents[n] for n in range(max(1, 6 * depth))]
        self.window, self.planned = latents[-1], (depth, latents, video_noise.sum())
        self.carried = None
        self.plans += 1

    def finish(self, depth, action_noise, state):
        digest = zlib.crc32(repr((depth, self.planned, action_noise.sum(), state)).encode())
        return np.random.default_rng(digest).normal(size=action_noise.shape)


def player_of(clips=False, asynchronous=False, **changes):
    settings = replace(policy_settings("droid"), tile_height=32, tile_width=32, **changes)
    network = Network(clips)
    return Player(settings, network, lambda frames: frames[0], asynchronous), network


def observe(player, ticks):
    for tick in ticks:
        player.observe([tick, tick], player.rig.example_state())


@pytest.mark.parametrize(
    ("context", "windows"),
    [
        (0, [(0, 0), (21, 21), (42, 42), (63, 63)]),
        (1, [(0, 0), (0, 20), (24, 44), (48, 68)]),
        (2, [(0, 0), (0, 20), (0, 44), (24, 68)]),
    ],
)
def test_the_history_ends_one_tick_before_the_prediction(context, windows):
    player, network = player_of(max_context_chunks=context)
    tick, rows = 0, 1
    for first, last in windows:
        observe(player, range(tick, tick + rows))
        tick, rows = tick + rows, len(player.predict())
        assert network.window == tuple(range(first, last + 1))
        assert rows == (21 if first == last else 24)


def test_a_short_history_is_never_padded():
    player, network = player_of()
    observe(player, [0])
    player.predict()
    observe(player, range(1, 21))
    assert (len(player.predict()), network.window) == (21, (20,))


def test_working_ahead_leaves_only_the_action_expert():
    player, network = player_of(clips=True)
    observe(player, range(22))
    player.predict()
    for ticks_left in reversed(range(24)):
        observe(player, [45 - ticks_left])
        if ticks_left:
            player.work_ahead(ticks_left)
    done = (network.encoded, network.plans)
    player.predict()
    assert (network.encoded, network.plans) == done == (1 + 21, 2)


@pytest.mark.parametrize("seed", range(12))
def test_no_forecast_changes_the_actions(seed):
    choose = random.Random(seed)
    context = 1 + seed % 3
    plain, _ = player_of(max_context_chunks=context)
    eager, _ = player_of(clips=seed % 2 == 0, max_context_chunks=context)
    tick = 0
    for _ in range(25):
        if choose.random() < 0.1:
            plain.reset(tick)
            eager.reset(tick)
        for ticks_left in reversed(range(choose.choice([1, 2, 12, 21, 24, 24, 30]))):
            tick += 1
            observe(plain, [tick])
            observe(eager, [tick])
            if choose.random() < 0.7:
                eager.work_ahead(ticks_left if choose.random() < 0.8 else choose.randrange(80))
        chosen = choose.choice([None, None, 5])
        np.testing.assert_array_equal(eager.predict(chosen), plain.predict(chosen))


@pytest.mark.parametrize("seed", range(12))
def test_an_early_prediction_is_the_one_after_its_tick(seed):
    choose, context = random.Random(seed), seed % 3
    plain, network = player_of(max_context_chunks=context)
    eager, _ = player_of(seed % 2 == 0, seed % 4 < 2, max_context_chunks=context)
    tick = 0
    for _ in range(25):
        if choose.random() < 0.1:
            plain.reset(tick)
            eager.reset(tick)
        for ticks_left in range(choose.choice([0, 11, 19, 20, 23, 23, 30]), 0, -1):
            tick += 1
            observe(plain, [tick])
            observe(eager, [tick])
            if seed > 3 and choose.random() < 0.7:
                eager.work_ahead(ticks_left)
        tick, state = tick + 1, plain.rig.example_state() + choose.random() / 10
        early = eager.predict_early(state)
        for player in (plain, eager):
            player.observe([tick, tick], state)
        expected = plain.predict()
        assert (early is None) == (tick in network.window)
        np.testing.assert_array_equal(eager.predict() if early is None else early, expected)


@pytest.mark.parametrize(
    "state", [[0.0] * 6, [np.nan] * 7, [np.inf] * 7, [[0.0] * 7], "pose", None, {"x": 1}]
)
def test_a_bad_state_is_refused_and_leaves_no_tick(state):
    player, _ = player_of()
    with pytest.raises(PraxisError, match="7 finite numbers"):
        player.observe([0, 0], state)
    with pytest.raises(PraxisError, match="7 finite numbers"):
        player.predict_early(state)
    with pytest.raises(PraxisError, match="call observe"):
        player.predict()


def test_frames_are_taken_by_name():
    player, network = player_of()
    with pytest.raises(PraxisError, match="exterior, wrist, but got exterior, hand"):
        player.observe({"exterior": 1, "hand": 2}, player.rig.example_state())
    player.observe({"wrist": 2, "exterior": 1}, player.rig.example_state())
    player.predict()
    assert network.window == (1,)


def test_on_a_gpu_regular_chunks_are_encoded_as_their_frames_arrive():
    player, network = player_of(clips=True, asynchronous=True)
    tick = 0
    for rows, ahead in [(1, 0), (21, 21), (24, 21), (30, 21), (24, 0), (24, 21)]:
        before = network.encoded
        observe(player, range(tick, tick := tick + rows))
        assert network.encoded - before == ahead
        player.predict()
    player.work_ahead(100)  # the caller's forecasts replace the player's
    before = network.encoded
    observe(player, range(tick, tick + 24))
    assert network.encoded == before


@pytest.mark.parametrize("context", [1, 2])
def test_asynchronous_encoding_changes_no_action(context):
    players = [
        player_of(True, asynchronous, max_context_chunks=context)[0] for asynchronous in (0, 1)
    ]
    draw, tick = random.Random(0), 0
    for rows in [1, 21, *(draw.choice([24, 24, 24, 5, 23, 40]) for _ in range(30))]:
        for player in players:
            observe(player, range(tick, tick + rows))
        np.testing.assert_array_equal(*(player.predict() for player in players))
        tick += rows
