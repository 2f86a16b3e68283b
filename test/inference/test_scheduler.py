"""The server's scheduler on simulated time, with about the job times of an H100 in FP8."""

import heapq
import itertools
import random
from collections import deque

import numpy as np
import pytest

from praxis_ros.errors import PraxisError
from praxis_ros.server.scheduler import WorkScheduler

TICK = 1 / 15
ENCODE, PLAN, FINISH = 0.016, 0.053, 0.003  # s
CHUNK = ENCODE + PLAN + FINISH


class Robot:
    """Works ahead in two jobs, then asks. What is not done ahead is done for the request.

    A flooding one asks again at once, and a frozen one never does. A lying one never does either,
    but keeps announcing a request.
    """

    def __init__(self, simulation, stride, kind="honest"):
        self.simulation, self.stride, self.kind = simulation, stride, kind
        self.slot = simulation.scheduler.admit(stride)
        self.jobs, self.reactions, self.used, self.asked = deque(), [], 0.0, None
        self.offer(ENCODE + PLAN, simulation.now)
        self.ask()

    def offer(self, seconds, deadline):
        self.jobs.append(seconds)
        self.slot.deadline = self.asked or deadline

    def ask(self):
        self.asked = self.simulation.now
        self.offer(FINISH, self.asked)

    def announce(self):
        self.slot.deadline = self.simulation.now + 0.02
        self.simulation.at(self.simulation.now + 0.01, self.announce)

    def done(self, seconds):
        now, at = self.simulation.now, self.simulation.at
        self.used += seconds
        if seconds != FINISH:
            return
        self.reactions.append(now - self.asked)
        waited = np.ceil(self.reactions[-1] / TICK) if self.stride == 24 else 0
        due, self.asked = max(now, self.asked + (waited + self.stride) * TICK), None
        if self.kind == "flooding":
            self.offer(ENCODE + PLAN, now)
            self.ask()
        elif self.kind == "lying":
            self.announce()
        elif self.kind == "honest":
            self.slot.deadline = due
            at(due - 5 * TICK, lambda: self.offer(ENCODE, due))
            at(due - TICK, lambda: self.offer(PLAN, due))
            at(due, self.ask)
        else:
            self.offer(PLAN, now)


class Simulation:
    def __init__(self, seed=0, slots=16):
        self.now, self.random, self.robots = 1.0, random.Random(seed), []
        self.scheduler = WorkScheduler(range(slots), CHUNK, 0.8, lambda: self.now)
        self._events, self._order = [], itertools.count()

    def at(self, time, event):
        heapq.heappush(self._events, (max(time, self.now), next(self._order), event))

    def add(self, count, stride=24, kind="honest"):
        for _ in range(count):
            moment = self.now + self.random.uniform(0, 1.6)
            self.at(moment, lambda: self.robots.append(Robot(self, stride, kind)))

    def advance(self, until):
        while self._events and self._events[0][0] <= until:
            self.now, _, event = heapq.heappop(self._events)
            event()
        self.now = until

    def run(self, seconds=60):
        end = self.now + seconds
        while self.now < end:
            ready = {robot.slot: robot for robot in self.robots if robot.jobs}
            slot, delay = self.scheduler.choose(ready)
            if slot is None:
                next_event = self._events[0][0] if self._events else end
                self.advance(min(next_event, self.now + (delay or seconds) + 1e-9))
                continue
            robot = ready[slot]
            if robot.kind == "honest" and robot.asked is None:  # it works ahead
                assert not any(r.asked and r.kind == "honest" for r in self.robots)
            job = robot.jobs.popleft()
            self.advance(self.now + (taken := job * self.random.uniform(0.95, 1.1)))
            self.scheduler.finish(slot, taken)
            robot.done(job)
        return self

    def of(self, kind):
        return [robot for robot in self.robots if robot.kind == kind]


@pytest.mark.parametrize("seed", range(12))
def test_nobody_starves_on_a_full_server_with_flooding_and_frozen_clients(seed):
    simulation = Simulation(seed)
    overlapping, flooding, frozen = (simulation.random.randrange(n) for n in (5, 4, 3))
    simulation.add(overlapping, stride=12)
    simulation.add(flooding, kind="flooding")
    simulation.add(frozen, kind="frozen")
    simulation.add(16 - 2 * overlapping - flooding - frozen)
    simulation.run()
    for robot in simulation.of("honest"):
        assert len(robot.reactions) >= 60 / ((robot.stride + 3) * TICK)
        assert max(robot.reactions) < 9 * TICK  # what a first chunk leaves in overlap
    for robot in simulation.of("flooding"):
        assert len(robot.reactions) >= 60 / 1.6 - 3 and robot.used < 0.1 * 60


def median_reaction(simulation):
    return np.median([x for robot in simulation.of("honest") for x in robot.reactions])


@pytest.mark.parametrize("seed", range(6))
def test_work_ahead_does_not_start_just_before_a_request(seed):
    simulation = Simulation(seed)
    simulation.add(16)
    assert median_reaction(simulation.run()) < 2 * FINISH


def test_a_request_that_never_comes_holds_up_nobody_for_long():
    simulation = Simulation()
    simulation.add(2, kind="lying")
    simulation.add(6)
    assert median_reaction(simulation.run()) < 2 * FINISH


def test_a_flood_takes_at_most_twice_a_robot_s_time_unless_nobody_else_needs_it():
    alone, pair, beside = (Simulation() for _ in range(3))
    alone.add(1, kind="flooding")
    pair.add(2, kind="flooding")
    beside.add(1, kind="flooding")
    beside.add(1)
    assert alone.run().robots[0].used > 50
    assert min(robot.used for robot in pair.run().robots) > 25
    beside.run(2)
    before = beside.of("flooding")[0].used
    assert beside.run().of("flooding")[0].used - before < 2.1 * CHUNK * 60 / 1.6
    assert np.median(beside.of("honest")[0].reactions) < 2 * FINISH


def test_leaving_and_coming_back_does_not_escape_the_pacing():
    simulation = Simulation()
    scheduler = simulation.scheduler
    scheduler.admit(24)
    slot, _ = scheduler.choose([scheduler.admit(24)])
    simulation.now += 100
    scheduler.finish(slot, 100)
    scheduler.release(slot)
    assert scheduler.choose([scheduler.admit(24)]) == (None, pytest.approx(1.6))


@pytest.mark.parametrize(
    ("slots", "stride", "admitted", "why"),
    [
        (64, 24, 17, "72 ms a chunk.* 81%"),
        (64, 12, 8, "limit is 80%"),
        (16, 24, 16, "--max-clients"),
        (64, 1, 1, "216%"),
    ],
)
def test_admission(slots, stride, admitted, why):
    scheduler = Simulation(slots=slots).scheduler
    taken = [scheduler.admit(stride) for _ in range(admitted)]
    with pytest.raises(PraxisError, match=why):
        scheduler.admit(stride)
    scheduler.release(taken[0])
    assert scheduler.admit(stride) is taken[0]
