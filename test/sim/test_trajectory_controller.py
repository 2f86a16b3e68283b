"""The stand-in for `joint_trajectory_controller`. Expected values are worked out by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from praxis_ros.errors import PraxisError
from praxis_ros.sim.trajectory_controller import TrajectoryController

ZERO, PERIOD = np.zeros(2), 0.25


def point(seconds, positions, velocities=(), accelerations=(), effort=()):
    fields = {"velocities": velocities, "accelerations": accelerations, "effort": effort}
    time = SimpleNamespace(sec=seconds, nanosec=0)
    return SimpleNamespace(time_from_start=time, positions=positions, **fields)


def trajectory(*points, names="ab", stamp=0):
    header = SimpleNamespace(stamp=SimpleNamespace(sec=stamp, nanosec=0))
    return SimpleNamespace(header=header, joint_names=names, points=points)


@pytest.mark.parametrize(
    ("derivatives", "quarter"), [((), 0.25), ((ZERO,), 0.15625), ((ZERO, ZERO), 0.103515625)]
)
def test_it_commands_a_period_ahead_on_a_line_a_cubic_or_a_quintic(derivatives, quarter):
    controller = TrajectoryController("ab", ZERO, PERIOD)
    controller.receive(trajectory(point(1, (2, 1), *derivatives), names="ba"), 50.0)
    assert controller.update(7.0, ZERO, ZERO) == pytest.approx([quarter, 2 * quarter])
    assert controller.update(9.0, ZERO, ZERO).tolist() == [1, 2]


@pytest.mark.parametrize(("from_desired", "expected"), [(False, 0.35), (True, 0.7)])
def test_a_new_trajectory_begins_at_the_measured_state_unless_told(from_desired, expected):
    controller = TrajectoryController("ab", np.full(2, 0.5), PERIOD)
    controller.interpolate_from_desired_state = from_desired
    controller.update(1.0, ZERO, ZERO)
    controller.receive(trajectory(point(1, (1, 1))), 1.0)
    measured = np.full(2, 2 / 15)
    assert controller.update(1.25, measured, ZERO) == pytest.approx([expected] * 2)


def test_a_stamp_dates_the_points():
    controller = TrajectoryController("ab", ZERO, PERIOD)
    controller.receive(trajectory(point(1, (8, 8)), stamp=51), 50.0)
    assert controller.update(7.0, ZERO, ZERO) == pytest.approx([1, 1])


@pytest.mark.parametrize(
    "message",
    [
        trajectory(),
        trajectory(point(1, (1,)), names="a"),
        trajectory(point(1, (1, 1)), names="ac"),
        trajectory(point(1, (1, 1)), point(1, (2, 2))),
        trajectory(point(1, (1, 1)), stamp=10),
        trajectory(point(1, (1, 1), (0, 1e-6))),
        trajectory(point(1, (1, 1), (0,))),
        trajectory(point(1, (), ZERO)),
        trajectory(point(1, (1, 1), effort=ZERO)),
        trajectory(point(1, (1, np.nan))),
    ],
)
def test_a_refused_trajectory_leaves_the_one_before(message):
    controller = TrajectoryController("ab", ZERO, PERIOD)
    controller.receive(trajectory(point(1, (4, 4))), 50.0)
    with pytest.raises(PraxisError):
        controller.receive(message, 50.0)
    assert controller.update(0.0, ZERO, ZERO) == pytest.approx([1, 1])
