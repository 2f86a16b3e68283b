"""Seeded runs of the controller under random requests, transitions, stops and rewinds.

Each service and each stop device has a transport queue of its own, and the node is sometimes held
up, so requests arrive in another order than they were sent. The judge knows the true order.
"""

import functools
import random
from collections import deque
from contextlib import suppress

import numpy as np
from support.cell import Cell, cell_settings

from praxis_ros.control import PERIOD, Cause, Controller, Phase, Stop
from praxis_ros.control.environment import Environment
from praxis_ros.control.requests import ControlRequest, RequestQueue
from praxis_ros.control.snapshot import Goal
from praxis_ros.control.stop_history import REORDER_WINDOW, Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Inputs, resolve_at_root
from praxis_ros.inputs.stops import StopMessage
from praxis_ros.rigs import get_rig

STOP_TOPIC, HEARTBEAT_TOPIC, TIMEOUT, WALL = "/praxis/stop_request", "/beat", 0.3, 0.8
GOAL_SECONDS = 0.7
LEASING = ("take_lease", "leased_start", "release_lease")
HOLDER, LEASED = "an evaluation", {"max_episode_time": 77.0}
TRANSITIONS = ("activate", "deactivate", "cleanup", "configure")
EVENTS = {  # by weight
    "start": 8,
    "stop": 2,
    "activate": 2,
    "deactivate": 1,
    "reconfigure": 1,
    "reset": 1,
    "press": 2,
    "release": 5,
    "unplug": 1,
    "rewind": 3,
    "stall": 2,
    "dropout": 2,
    "silence": 3,
    "teleoperate": 1,
    "push": 1,
    "goal": 4,
    "home": 3,
    "finish": 1,
    "cancel": 1,
    "take_over": 2,
    "hand_back": 7,
    "set": 2,
    "task": 1,
    "evaluate": 2,
    "leased_start": 1,
    "release_lease": 1,
}
# The events that stay common in a run that is calm enough for an episode or a move home to last.
CALM = ("start", "goal", "take_over", "hand_back"), ("home",), ("evaluate", "silence")


@functools.cache
def settings_for(loops, heartbeat):
    values = {"use_sim_time": loops, "restart_on_rewind": loops, "guard.heartbeat_timeout": TIMEOUT}
    values |= {"guard.heartbeat_topics": [HEARTBEAT_TOPIC] * heartbeat, "guard.max_state_age": 0.1}
    values |= {
        "arm.home_speed": 0.25,
        "arm.workspace_max": [WALL, 0.8, 1.1],
        "schedule.mode": "overlap",
    }
    home = get_rig("droid").example_state()[:6] + np.array([0, 0.01, 0, 0, 0, 0])
    return cell_settings("droid", values | {"arm.home": home.tolist()})


class Encoder:
    """A future that is done some steps later."""

    def __init__(self, run):
        self._run, self._due = run, run.step + run.random.choice((0, 0, 2, 6))

    def done(self):
        return self._run.step >= self._due

    def cancel(self):
        pass

    def result(self):
        return None


class Orders(Environment):
    """Stands for ROS, the drivers and the operators."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.loops, self.heartbeat = pick.random() < 0.6, pick.random() < 0.3
        # Either transport delays reorder the requests, or the senders' clocks tell nothing.
        self.clocks_agree = pick.random() < 0.7
        self.cell = Cell(settings_for(self.loops, self.heartbeat), latency=0.0)
        self.home = self.cell.state.copy()
        self.step, self.steady = 0, SECOND
        self.controller = Controller(
            self.cell.settings, None, clock=lambda: Receipt(self.advance(), self.steady)
        )
        self.requests, self.queues, self.until = RequestQueue(self.controller), {}, {}
        self.lifecycle, self.violation = "unconfigured", None
        self.devices = {"door": 0, "pedal": 0}  # how often each was replugged
        # The judge's records. Times are those of sending.
        self.last_start = self.last_stop = 0
        self.last_takeover = self.last_hand_back = self.resumptions = 0
        self.starts, self.goal, self.goal_ticks = 0, None, None  # ticks since a goal's start
        self.holders, self.beats = set(), {}
        self.needs = "a start"
        self.last_renewal, self.leased_start = 0, None  # a step, and a count of starts
        self.home_start, self.home_commands = None, 0  # the first is a count of starts
        self.is_unattended, self.stop_before_lease = seed % 2 == 1, 0
        self.commands, self.causes = 0, set()
        self.transition("configure", None)

    def advance(self):
        self.steady += 1
        return self.steady

    def lasts(self, event):
        return self.step < self.until.get(event, 0)

    # The operators

    def send(self, queue, *content):
        delay = self.random.choice((0, 0, 0, 1, 3)) if self.clocks_agree and queue != "beat" else 0
        self.queues.setdefault(queue, deque()).append((self.step + delay, self.advance(), content))

    def happen(self, event):
        pick = self.random
        name = pick.choice(tuple(self.devices))
        device = name, self.devices[name]
        if event in ("start", "home", "stop", "reset", "goal", "cancel", "finish", "set", "task"):
            self.send(event, event)
        elif event == "evaluate":  # its client renews the lease for a while, and is then killed
            self.until[event] = self.step + pick.randrange(2, 10)
            self.send("lease", "take_lease")
        elif event in LEASING:
            self.send("lease", event)
        elif event in ("take_over", "hand_back"):  # by two people, so they can overtake each other
            self.send(("takeover", name), event)
        elif event in TRANSITIONS:
            self.send("change_state", event)
        elif event == "reconfigure":
            for transition in TRANSITIONS[1:]:
                self.send("change_state", transition)
        elif event in ("press", "release"):
            self.send(device, "button", device, event == "press")
        elif event == "unplug":
            self.devices[name] += 1
        elif event == "rewind":
            self.cell.now -= pick.randrange(2, 30) * PERIOD
            self.beats = {name: min(time, self.cell.now) for name, time in self.beats.items()}
        elif event == "push":
            self.cell.state[0] = WALL + 0.05 if self.cell.state[0] < WALL else self.home[0]
        else:
            self.until[event] = self.step + pick.randrange(2, 10)

    def has_gone(self, device):
        return device[1] != self.devices[device[0]]

    # ROS

    def collect(self):
        arrived = []
        for queue in self.random.sample(list(self.queues.values()), len(self.queues)):
            while queue and queue[0][0] <= self.step:
                arrived.append(queue.popleft()[1:])
        taken, now = self.advance(), self.cell.now
        for sent, (kind, *rest) in arrived:
            receipt = Receipt(taken, sent if self.clocks_agree else 0)
            if kind == "beat":
                self.beats[rest[0]] = now
                message = StopMessage(False, rest[0])
                self.controller.receive_stop_message(HEARTBEAT_TOPIC, message, now, receipt)
            elif kind == "button":
                self.note_button(sent, *rest)
                message = StopMessage(rest[1], rest[0], self.has_gone)
                self.controller.receive_stop_message(STOP_TOPIC, message, now, receipt)
            else:
                if kind in ("stop", "deactivate", "cancel"):
                    self.last_stop = max(self.last_stop, sent)
                elif kind == "take_over":
                    self.last_takeover = max(self.last_takeover, sent)
                request = self.translate(kind, sent)
                reply = functools.partial(self.reply, kind, request, receipt, sent)
                self.requests.put(request, receipt, reply)

    def translate(self, kind, sent):
        task = self.cell.policy.tasks[sent % 2]
        words = {
            "deactivate": ("stop", kind),
            "take_over": ("takeover", True),
            "finish": ("finish", True),
            "hand_back": ("takeover", False),
            "goal": ("goal", Goal(task if sent % 3 else "", None, GOAL_SECONDS)),
            "set": ("change", {"schedule.slowdown": 1 + sent % 2}),
            "task": ("change", {"task": task}),
        }
        return ControlRequest(
            *words.get(kind, ("wait" if kind in TRANSITIONS + LEASING else kind, kind))
        )

    def reply(self, kind, request, receipt, sent, granted, _):
        if kind in TRANSITIONS:
            granted = self.transition(kind, receipt)
        elif kind in LEASING:
            granted = self.use_lease(kind, receipt)
        elif (
            granted
            and kind in ("start", "reset", "goal", "set", "task")
            and self.controller.lease.holder
        ):
            self.violation = f"another client's {kind} during a lease"
        if granted and kind == "finish" and self.home_start == self.controller.starts:
            self.violation = "a late verdict reached the move home"
        elif granted and kind == "finish":
            self.needs = "a start"
        elif granted and kind == "hand_back":
            self.last_hand_back = max(self.last_hand_back, sent)
        elif granted and kind == "goal":
            self.goal = request.value, sent
        elif granted and kind in ("start", "activate", "leased_start", "home"):
            self.last_start, self.needs = max(self.last_start, sent), None
            self.home_start = self.controller.starts if kind == "home" else None
        self.note_start()

    def use_lease(self, kind, receipt):
        controller, now = self.controller, self.cell.now
        with suppress(PraxisError):
            if kind == "take_lease":
                self.stop_before_lease = (
                    self.stop_before_lease if controller.lease.holder else self.last_stop
                )
                controller.lease.take(HOLDER, LEASED, now, self.is_unattended)
                self.last_renewal = self.step
                self.send("lease", "leased_start")  # as the client does, after the answer
            elif kind == "leased_start":
                controller.request_leased_start(HOLDER, receipt, now)
                self.leased_start = controller.starts
                if self.is_unattended and self.last_stop != self.stop_before_lease:
                    self.violation = "an unattended start after a stop"
            else:
                controller.lease.end(HOLDER, kind, now)
            return True
        return False

    def transition(self, name, receipt):
        """ROS's lifecycle offers each transition in one state only."""
        controller, settings = self.controller, self.cell.settings
        match name, self.lifecycle:
            case "configure", "unconfigured":
                controller.stop_topics.follow(settings.guard, resolve_at_root)
                self.inputs = Inputs(settings, stops=controller.stop_topics)
                controller.configure(settings, self.cell.inference, self)
                self.lifecycle = "inactive"
            case "activate", "inactive":
                with suppress(PraxisError):
                    return controller.request_start(receipt, self.cell.now, 1.0)
            case "deactivate", "active":
                controller.stop(name)
                self.lifecycle = "inactive"
            case "cleanup", "inactive":
                controller.cleanup(name)
                self.lifecycle = "unconfigured"
        return False

    # The controller's environment

    def vetoes(self, reading, starting):
        return [Stop(Cause.OTHER_COMMANDER, "")] * self.lasts("teleoperate")

    def encode_task(self, text):
        return Encoder(self)

    def tick_now(self):
        cell, before = self.cell, self.controller.last_tick
        for topic, message in () if self.lasts("dropout") else cell.sense().items():
            self.inputs.receive(topic, message, cell.now)
        tick = self.controller.tick(cell.now, self.inputs.read(cell.now))
        self.violation = self.violation or self.judge(tick, before)
        if tick.action is not None:
            cell.state = tick.action.values.copy()

    def run_step(self, events):
        self.step += 1
        self.steady += PERIOD
        self.cell.now += PERIOD
        for event in events:
            self.happen(event)
        for device in ("steady", "faulty") if self.heartbeat else ():
            if device == "steady" or not self.lasts("silence") or self.step < 4:
                self.send("beat", "beat", device)
        if self.lasts("stall") and self.step >= 4:  # by then each heartbeat has shown itself
            return None
        self.collect()
        for _ in range(min(len(self.requests), self.random.choice((1, 9)))):
            self.requests.serve(self.cell.now)
        if self.lasts("evaluate"):
            self.controller.lease.renew(HOLDER)
            self.last_renewal = self.step
        self.controller.lease.watch(self.cell.now)
        self.controller.poll(self.cell.now)
        self.note_start()
        if self.lifecycle != "unconfigured":
            self.tick_now()
        return self.violation

    def play(self):
        """Returns the first violation, or None."""
        pick, weights = self.random, EVENTS
        if common := pick.choices((*CALM, ()), (0.3, 0.1, 0.1, 0.5))[0]:
            weights = {
                event: weight / (1 if event in common else 8) for event, weight in EVENTS.items()
            }
        for _ in range(50):
            count = pick.choice((0, 0, 0, 1, 1, 3))
            if violation := self.run_step(pick.choices(tuple(weights), weights.values(), k=count)):
                return violation
        return self.recover()

    def recover(self):
        """Whatever came before, a cell that is put right must start."""
        self.until.clear()
        script = ["release"] * 3 + ["stop", "configure"]
        self.cell.state = self.home.copy()
        while any(self.queues.values()) or self.requests or script:
            if script and not any(self.queues.values()) and (event := script.pop()):
                for device in self.devices.items() if event == "release" else ():
                    self.send(device, "button", device, False)
                if event != "release":
                    self.happen(event)
            if violation := self.run_step(()):
                return violation
        self.cell.state = self.home.copy()
        self.steady += REORDER_WINDOW
        for events in [("hand_back",)] + [()] * 25 + [("start",)] + [()] * 8:
            before = self.commands
            if violation := self.run_step(events):
                return violation
        return None if self.commands > before else "a good start did not move the arm"

    # The judge

    def note_start(self):
        if self.controller.starts > self.starts:
            self.starts, self.lifecycle, self.goal_ticks = self.controller.starts, "active", None
        if self.goal is not None and self.goal[0].episode is not None:
            self.last_start, self.needs = max(self.last_start, self.goal[1]), None
            self.goal, self.goal_ticks = None, 0

    def note_button(self, sent, device, pressed):
        if pressed and device not in self.holders:
            self.last_stop = max(self.last_stop, sent)
        if pressed:
            self.holders.add(device)
        else:
            self.holders = {d for d in self.holders if d != device and not self.has_gone(d)}

    def judge(self, tick, before):
        rewound = before is not None and tick.time < before.time
        resumes = before is not None and before.phase is Phase.TAKEN_OVER and tick.request
        self.resumptions += bool(resumes)
        if self.goal_ticks is not None and tick.phase is not Phase.STARTING:
            self.goal_ticks += before is None or tick.time != before.time  # not an extra tick
        silent = any(tick.time - time > TIMEOUT * SECOND for time in self.beats.values())
        goes_home = self.home_start == self.controller.starts
        if tick.stop is not None:
            self.causes.add(tick.stop.cause)
            if tick.stop.cause not in (Cause.REQUESTED, Cause.CANCELLED):
                self.needs = self.needs or (
                    "a rewind" if self.loops and not goes_home else "a start"
                )
        if rewound and self.needs == "a rewind":
            self.needs = None
        begins = tick.request is not None and tick.request.chunk == 0
        if (begins or resumes) and tick.reading.state[0] > WALL + 0.03:
            return "an episode that began outside the workspace"
        if goes_home and tick.request is not None:
            return "an episode after a request to go home"
        if tick.action is None:
            return None
        self.commands += 1
        self.home_commands += goes_home
        is_leased = self.leased_start == self.controller.starts
        has_leased_settings = self.controller.settings.max_episode_time == 77.0
        for wrong, violation in (
            (self.holders, "a command while a stop device holds true"),
            (silent, "a command while a heartbeat is silent"),
            (self.lasts("teleoperate"), "a command beside another commander"),
            (self.last_start < self.last_stop, "a command after a stop, with no later start"),
            (self.last_hand_back < self.last_takeover, "a command while a person has the arm"),
            ((self.goal_ticks or 0) > GOAL_SECONDS * 15 + 1, "a command after a goal's time"),
            (is_leased and self.step - self.last_renewal > 8, "a command for a silent client"),
            (
                is_leased != has_leased_settings and not goes_home,
                "a command under another client's settings",
            ),
            (goes_home != (tick.phase is Phase.HOMING), "a command of another kind than was asked"),
            (self.lifecycle != "active", "a command from an inactive node"),
            (self.needs, f"a command after the guard's stop, without {self.needs}"),
        ):
            if wrong:
                return violation
        return None
