"""The schedules, run in PyTorch: work that is left out or reordered changes no action."""

import pytest
from support.small import TASK, largest_difference, small_checkpoint, ticks_of

from export_tools.backends.eager import eager_player
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.policy.playback import play


@pytest.mark.parametrize(
    "settings",
    [
        {"num_steps": 1, "n_action_steps": 10},
        {"num_steps": 3, "cfg_scale": 2.0, "cfg_video_scale": 1.0, "t_shift": 1.0},
        {"num_steps": 3, "max_context_chunks": 3},
    ],
    ids=["one step, cut short", "action guidance alone", "three chunks of history"],
)
def test_other_sampler_settings_match_lerobot(tmp_path, settings):
    checkpoint = small_checkpoint(tmp_path, **settings)
    ticks, chunks = ticks_of(checkpoint), checkpoint.settings.max_context_chunks + 2
    player = eager_player(checkpoint, TASK)
    expected = play(LeRobotPolicy(checkpoint, TASK, "float32", "cpu"), ticks, chunks)
    assert largest_difference(player.rig, play(player, ticks, chunks), expected) < 1e-4
