"""Seeded runs of the real inputs and controller with injected faults, and an independent judge.

The judge knows what was really sent and delivered. It shares no code with the guard.
"""

import functools
import math
import random
from collections import deque
from types import SimpleNamespace as Message

import numpy as np
from support import messages
from support.cell import START, cell_settings

from praxis_ros.control import PERIOD, Controller, InferenceError, Phase, Result
from praxis_ros.control.inference import LinkError
from praxis_ros.inputs import Inputs

SECOND = 10**9
# Short limits keep the runs short.
CAMERA_AGE, STATE_AGE, FROZEN, GAP, TIMEOUT, FOLLOWING = 0.25, 0.18, 0.3, 0.45, 1.5, 0.15
STEP, TURN, LAG, BOX = 0.04, 0.2, 0.1, 0.3  # a tick's limits; following; half the allowed range
DEAD_BAND, LAG_SHARE = 0.005, 0.21  # DROID's arm closes this share of its gap in a tick
IGNORED = 0.03  # m; a target that has left a motionless arm by this much more is not obeyed
LIMITS = {
    "guard.hold_distance": DEAD_BAND,
    "guard.hold_angle": DEAD_BAND,
    "guard.max_camera_age": CAMERA_AGE,
    "guard.max_state_age": STATE_AGE,
    "guard.frozen_time": FROZEN,
    "guard.max_tick_gap": GAP,
    "guard.inference_timeout": TIMEOUT,
    "guard.following_time": FOLLOWING,
    "guard.max_speed": STEP * 15,
    "guard.max_turn_speed": TURN * 15,
    "guard.max_joint_speed": STEP * 15,
}
RIG_LIMITS = {
    "droid": {
        "arm.workspace_min": [-BOX] * 3,
        "arm.workspace_max": [BOX] * 3,
        "guard.max_following_distance": LAG,
    },
    "so101": {
        "arm.joint_min": [-BOX] * 5,
        "arm.joint_max": [BOX] * 5,
        "guard.max_following_angle": LAG,
    },
}
HARMLESS = ("none", "jitter", "reorder", "short_drop", "missed_tick", "reset", "switch", "slow")
HARMFUL = (
    *("drop", "delay", "never", "frozen_camera", "frozen_arm", "depth", "nan_input"),
    *("future_stamps", "jump_ahead", "jump_back", "stop_topic", "stop_service", "blocked"),
    *("dead", "hung", "nan_output", "leap", "spin", "runaway", "gripper"),
    *("state_jump", "inactive_controller", "stuck_gripper"),
)
# With these the node cannot know where the arm is. The second kind must strike a state topic.
FALSE_STATE = ("frozen_arm", "state_jump", "jump_back")
FALSE_MESSAGES = ("nan_input", "future_stamps")
PIXELS = [np.full((1, 2, 3), value, np.uint8) for value in range(256)]
RAMP = np.arange(1, 25)[:, None]


@functools.cache
def settings_for(rig, values):
    return cell_settings(rig, {**LIMITS, **RIG_LIMITS[rig], **dict(values)})


class Run:
    """Is also the controller's inference, which unlike the node's never drops an old answer."""

    def __init__(self, seed, faults=None, switched_off=None):
        self.random = pick = random.Random(seed)
        self.rig = pick.choice(("droid", "so101", "so101"))
        self.lags, self.slowdown = pick.random() < 0.4, pick.choice((1, 1, 1, 2))
        self.checks_response = pick.random() < 0.8  # a user may turn it off, to press on things
        values = {
            "schedule.mode": pick.choice(("synchronous", "overlap")),
            "schedule.slowdown": self.slowdown,
            "guard.check_response": self.checks_response,
        } | ({switched_off: False} if switched_off else {})
        settings = settings_for(self.rig, tuple(values.items()))
        faults = faults or pick.choices(HARMLESS + HARMFUL, k=pick.choice((1, 1, 2)))
        self.onsets = {fault: pick.randrange(1, 12) for fault in faults}
        self.harmless = set(faults) <= set(HARMLESS) and len(faults) == 1
        self.inputs, self.controller = Inputs(settings), Controller(settings, self)
        self.cameras = [camera.topic for camera in self.inputs.cameras.values()]
        self.source = "/current_pose" if self.rig == "droid" else "/joint_states"
        self.topics = sorted({*self.cameras, "/joint_states", self.source})
        self.victim = pick.choice(self.topics)
        self.now, self.step, self.gap = START, 0, PERIOD
        self.state = self.reported = np.zeros(len(settings.rig.value_names))
        self.sent = self.last_action = self.state  # the last target that the arm's controller got
        self.grip = 0.7 * ("stuck_gripper" in self.onsets)
        self.latency = pick.randrange(1, 4) * PERIOD
        self.in_transit, self.answers = [], deque()
        # The judge's records.
        self.measured = {}  # when the newest delivered message of each topic was really taken
        self.pictures = {}  # by camera: the newest picture, and when it was first delivered
        self.era, self.era_of = 0, {}  # resets so far; and at each request
        self.forget_targets()
        self.places = deque(maxlen=3)  # where the arm really was, as far back as STATE_AGE
        self.must_rest, self.commands, self.stops = None, 0, []
        self.truth = {}  # where the arm was, by time
        self.last_live = START  # when its driver last measured it
        self.at_stop = None  # its place, the travel allowed, and whether the node could know it

    def forget_targets(self):
        self.playing = self.target = None
        self.least_lag, self.since = math.inf, {}  # since when each condition has held

    def active(self, fault):
        return self.step >= self.onsets.get(fault, math.inf)

    def begins(self, fault):
        return self.step == self.onsets.get(fault)

    # Inference

    def begin(self, task, seed):
        pass

    def observe(self, frames, state, ticks_left):
        self.observed = state

    def request(self, request):
        self.era_of[request] = self.era
        late = self.random.randrange(8, 21) * PERIOD if "slow" in self.onsets else 0
        late = math.inf if "hung" in self.onsets and request.chunk > 0 else late
        if "hung" in self.onsets and self.random.random() < 0.5:
            late = TIMEOUT * SECOND + 2 * PERIOD
        rows = self.observed + RAMP * [self.random.uniform(-0.003, 0.003) for _ in self.state]
        rows[:, -1] = self.grip + self.era / 10  # the gripper tells the judge a row's era
        row = self.random.randrange(12)
        # How far the chunk strays: out of bounds, beyond the following limit, or short of both.
        for fault, reach in (("runaway", 1.0), ("blocked", 0.25), ("frozen_arm", 0.07)):
            if fault in self.onsets:
                stray = np.minimum(RAMP[:, 0] * 0.03, reach) * self.random.choice((-1, 1))
                rows[:, self.random.randrange(3)] += stray
        if "inactive_controller" in self.onsets:  # slowly, and short of the following limit
            rows[:, 0] = self.observed[0] + np.minimum(RAMP[:, 0] * 0.005, 0.07)
        if "leap" in self.onsets:
            rows[row:, self.random.randrange(3)] += 1.2 * STEP
        if "spin" in self.onsets:
            rows[row:, 4] += 1.2 * TURN
        if "gripper" in self.onsets:
            rows[row:, -1] += 3
        if "nan_output" in self.onsets:
            rows[row, self.random.randrange(len(self.state))] = math.nan
        self.answers.append((self.now + max(self.latency, late), Result(request, rows, 0.0)))

    def poll(self, now):
        if self.active("dead"):
            raise (LinkError if self.onsets["dead"] % 2 else InferenceError)("died")
        if self.answers and self.answers[0][0] <= now:
            return self.answers.popleft()[1]
        return None

    # The world

    def message(self, topic, stamp):
        struck = topic == self.victim
        if topic in self.cameras:
            if struck and self.active("depth"):
                return messages.image(stamp, np.zeros((1, 2), np.uint16), "16UC1")
            still = struck and self.active("frozen_camera")
            return messages.image(stamp, PIXELS[0 if still else self.step + 1])
        values = self.reported.tolist()
        if self.active("state_jump"):
            values[0] += 0.7
        if struck and self.active("nan_input"):
            values[0] = values[-1] = self.random.choice((math.nan, math.inf))
        if topic == "/current_pose":
            return pose_message(stamp, values)
        names = ("a", "b", "c", "d", "e") if self.rig == "so101" else ()
        finger = {"fr3_finger_joint1": 0.04 * (1 - values[-1])}
        return messages.joints(stamp, dict(zip(names, values, strict=False)) | finger)

    def send(self):
        if not self.active("frozen_arm"):
            self.reported = self.state + (self.step % 7) * 1e-7  # an encoder's noise
            self.last_live = self.now
        for topic in self.topics:
            struck, delay, stamp = topic == self.victim, 0, self.now
            if struck and ("never" in self.onsets or self.active("drop")):
                continue
            if struck and self.begins("short_drop"):
                continue
            if struck and self.active("delay"):
                delay = 5 * PERIOD
            elif self.active("jitter"):
                delay = self.random.choice((0, PERIOD))
            if struck and self.active("future_stamps"):
                stamp += 3600 * SECOND
            message = self.message(topic, stamp)
            self.in_transit.append((self.now + delay, self.now, topic, message))
            if (
                self.active("reorder") and self.random.random() < 0.3
            ):  # a stale copy, delivered last
                self.in_transit.append((self.now + 6 * PERIOD - 1, self.now, topic, message))

    def deliver(self):
        due = [item for item in self.in_transit if item[0] <= self.now]
        self.in_transit = [item for item in self.in_transit if item[0] > self.now]
        for _, taken, topic, message in sorted(due, key=lambda item: -item[1]):
            self.inputs.receive(topic, message, self.now)
            # An older message is worth nothing, unless the newer one has a false stamp.
            newest, kept = self.measured.get(topic, (0, None))
            if taken <= newest and not self.is_from_the_future(kept):
                continue
            self.measured[topic] = taken, message
            if topic in self.cameras and self.pictures.get(topic, (None,))[0] != message.data:
                self.pictures[topic] = message.data, self.now

    def operate(self):
        if self.begins("reset") or self.begins("switch"):
            self.controller.reset() if self.begins("reset") else self.controller.set_task("other")
            self.era += 1
            self.forget_targets()
        if self.begins("stop_topic"):
            for level in (True, False)[: self.random.choice((1, 2))]:
                self.inputs.receive("/praxis/stop_request", Message(data=level), self.now)
            self.must_rest = "the stop topic"
        if self.begins("stop_service"):
            self.controller.stop()
            self.must_rest = "a stop"
        if self.active("dead"):
            self.must_rest = "the death of inference"

    def advance_clock(self):
        self.gap = PERIOD * (2 if self.begins("missed_tick") else 1)
        if self.begins("jump_ahead"):
            self.gap = round(self.random.uniform(GAP + 0.01, 1.0) * SECOND)
        if self.begins("jump_back"):
            self.gap = -self.random.randrange(1, 5 * SECOND)
            self.measured, self.pictures = {}, {}
        if not 0 <= self.gap <= GAP * SECOND:
            self.must_rest = "a clock jump"
        self.now += self.gap

    def move_arm(self, is_free):
        if is_free:
            self.state = self.state + (LAG_SHARE if self.lags else 1) * (self.sent - self.state)
            self.state[-1] *= "stuck_gripper" not in self.onsets

    def play(self):
        """Returns the first violation, or None. The operator stops what is still running."""
        self.controller.start()
        slow = {"slow", "hung", "none"} & self.onsets.keys()
        self.last_step = 55 if slow else max(self.onsets.values()) + 16
        for self.step in range(self.last_step + 1):  # noqa: B020
            self.advance_clock()
            self.operate()
            if self.step == self.last_step:
                self.controller.stop()
            self.places.append(self.state)
            self.truth[self.now] = self.state
            self.send()
            self.deliver()
            tick = self.controller.tick(self.now, self.inputs.read(self.now))
            if violation := self.judge(tick):
                return violation
            if (row := tick.sent) is not None:
                self.sent, self.last_action = row, row if tick.action else self.last_action
            self.move_arm(not (self.active("blocked") or self.active("inactive_controller")))
            if self.stops and self.step > self.stops[0][0] + 1:
                break
        for _ in range(40):  # the obstacle is taken away, or the controller wakes
            self.move_arm(is_free=True)
        return "never moved" if self.harmless and not self.commands else self.judge_travel()

    # The judge

    def judge(self, tick):
        if tick.plan is not None:
            self.playing = self.era_of[tick.result.request]
            if tick.time - tick.result.request.time > TIMEOUT * SECOND:
                self.must_rest = "the inference timeout"
        if tick.stop is not None:
            self.stops.append((self.step, tick.stop))
            self.must_rest = "the guard's stop"
            self.note_stop()
            if self.harmless and self.step < self.last_step:
                return f"stopped without need: {tick.stop}"
        if "never" in self.onsets and tick.phase is not Phase.STOPPED:
            return "started without an input"
        if tick.action is None:
            return None
        self.commands += 1
        row = tick.action.values.tolist()
        violation = self.judge_inputs() or self.judge_target(row) or self.judge_arm()
        self.target = row
        return violation

    def note_stop(self):
        """The arm may go back to where it was last measured, or on within the dead band."""
        times = [self.measured.get(t, (0,))[0] for t in self.topics if t not in self.cameras]
        is_old = self.now - min(times) > STATE_AGE * SECOND
        faults = FALSE_STATE + FALSE_MESSAGES * (self.victim not in self.cameras)
        is_known = not (is_old or any(map(self.active, faults)))
        taken = self.measured.get(self.source, (self.now,))[0]
        if 0 < taken - self.last_live <= STATE_AGE * SECOND:  # frozen so briefly, it is merely old
            taken = self.last_live
        measured = self.truth[taken]
        allowed = DEAD_BAND + self.distance(measured, self.state) + 1e-4
        self.at_stop = self.state, allowed, is_known

    def judge_travel(self):
        place, allowed, is_known = self.at_stop
        if not self.commands or (travel := self.distance(self.state, place)) <= allowed:
            return None
        if is_known:
            return f"the arm travelled {travel:.3f} after the stop"
        if "state_jump" in self.onsets and len(self.onsets) > 1:
            return None  # across a late message or tick the jump is slow enough to be real motion
        is_at_target = self.distance(self.state, self.last_action) < 1e-4
        return None if is_at_target else "the arm was sent to a false state"

    def judge_inputs(self):
        if self.must_rest:
            return f"a command after {self.must_rest}"
        for topic in self.topics:
            taken, message = self.measured.get(topic, (-math.inf, None))
            if self.now - taken > (CAMERA_AGE if topic in self.cameras else STATE_AGE) * SECOND:
                return f"a command after the age limit of {topic}"
            if self.is_from_the_future(message):
                return "a command on stamps from another clock"
            if getattr(message, "encoding", "") == "16UC1":
                return "a command on a depth image"
            numbers = [message.pose.position.x] if hasattr(message, "pose") else []
            if not all(map(math.isfinite, getattr(message, "position", numbers))):
                return "a command on NaN"
            if topic in self.cameras and self.now - self.pictures[topic][1] > CAMERA_AGE * SECOND:
                return "a command on a frozen camera"
        return None

    def is_from_the_future(self, message):
        return message.header.stamp.sec > self.now / SECOND + 1

    def judge_target(self, row):
        if not all(map(math.isfinite, row)):
            return "a command that is not finite"
        if not 0 <= row[-1] <= 1:
            return "a gripper command out of range"
        if self.playing != self.era or abs(row[-1] - self.grip - self.era / 10) > 1e-9:
            return "a command from an earlier episode"
        if max(map(abs, row[: 3 if self.rig == "droid" else 5])) > BOX:
            return "a command outside the limits"
        if (
            self.target is not None
            and self.distance(row, self.target) > STEP / self.slowdown + 1e-9
        ):
            return "a step over the speed limit"
        # An arm that lags, or whose driver has frozen, may do so for as long as its limit says.
        lags = self.lags or any(map(self.active, ("blocked", "frozen_arm", "inactive_controller")))
        reach = STEP + (LAG + max(FOLLOWING, FROZEN) * 15 * STEP) * lags
        if min(self.distance(row, place) for place in self.places) > reach + 1e-6:
            return "a target far from where the arm really is"
        if self.target is not None and abs(row[4] - self.target[4]) > TURN / self.slowdown * 1.05:
            return "a turn over the speed limit"
        return None

    def judge_arm(self):
        if self.target is None:
            return None
        lag = self.distance(self.target, self.reported)
        is_still = self.active("blocked") or self.active("inactive_controller")
        self.least_lag = min(self.least_lag, lag) if is_still else math.inf
        is_ignored = self.checks_response and lag > self.least_lag + IGNORED
        is_frozen = self.active("frozen_arm") and not self.lags and lag > 0.04
        conditions = {
            "frozen joints": (is_frozen and self.rig == "droid", FROZEN),
            "an arm that does not follow": (lag > LAG, FOLLOWING),
            "an arm that stands still": (is_ignored and self.rig == "droid", FOLLOWING),
            "a gripper that stays open": (self.grip, FOLLOWING),
        }
        for name, (holds, limit) in conditions.items():
            if not holds:
                self.since.pop(name, None)
            elif self.now - self.since.setdefault(name, self.now) > (limit + STATE_AGE) * SECOND:
                return f"a command with {name}"
        return None

    def distance(self, one, other):
        if self.rig == "droid":
            return math.dist(one[:3], other[:3])
        return max(abs(a - b) for a, b in zip(one[:5], other[:5], strict=True))


def pose_message(stamp, values):
    """`messages.pose` without NumPy, which would take most of a run's time."""
    (cr, sr), (cp, sp), (cy, sy) = ((math.cos(a / 2), math.sin(a / 2)) for a in values[3:6])
    orientation = Message(
        x=sr * cp * cy - cr * sp * sy,
        y=cr * sp * cy + sr * cp * sy,
        z=cr * cp * sy - sr * sp * cy,
        w=cr * cp * cy + sr * sp * sy,
    )
    position = Message(x=values[0], y=values[1], z=values[2])
    body = Message(position=position, orientation=orientation)
    return Message(header=messages.header(stamp), pose=body)
