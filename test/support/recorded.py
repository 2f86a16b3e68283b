"""What the fake node has recorded."""

from support.fake_policy import FakePolicy

from praxis_ros.bags import Bag
from praxis_ros.control import LocalInference
from praxis_ros.recording.exact_replay import ExactReplay
from praxis_ros.recording.reader import Recording


def replayed_entries(path, tasks):
    """The entries, after a check that the policy and the controller give every action again."""
    recording = Recording(Bag(path))
    policy = FakePolicy(recording.settings.rig)
    policy.tasks = tasks
    again = ExactReplay(recording.settings, LocalInference(policy), recording.run)
    entries = list(recording.entries())
    for entry, tick in zip(entries, again.ticks(entries), strict=True):
        assert (tick.episode, tick.phase, tick.seed) == (
            *(entry.tick.episode, entry.tick.phase, entry.tick.seed),
        )
    assert again.matches and not recording.bag.warnings
    return entries
