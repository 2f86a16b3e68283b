"""Seeded runs of a Franka whose drivers report false values, and an operator who keeps starting it.

The judge knows where the arm really is, and looks at nothing that the inputs make of the messages.
"""

import functools
import math
import random

import cv2
import numpy as np
from support import messages
from support.cell import START, cell_settings

from praxis_ros.control import PERIOD, Controller, Result, setup
from praxis_ros.control.environment import Environment
from praxis_ros.inputs import SECOND, Inputs
from praxis_ros.inputs.reading import Damaged, OtherPublisher
from praxis_ros.rigs import kinematics, pose

STEP, STATE_AGE, TICKS = 0.04, 0.2, 20
NAMES, FINGER = [f"fr3_joint{number}" for number in range(1, 8)], "fr3_finger_joint1"
REST = np.array([0, -0.3, 0, -2.2, 0, 1.9, 0])
CHAIN = kinematics.builtin("fr3").chain("fr3_link0", "fr3_link8")
TCP = pose.pose_to_transform([0, 0, 0.1034, 0, 0, -math.pi / 4])
CAMERA, JOINTS, FINGERS = "/wrist/image_raw", "/joint_states", "/fingers"
HARMLESS = ("none", "padded_jpeg", "late_stamps", "second_finger", "other_device")
DAMAGE = ("cut_jpeg", "short_image", "jpeg_as_yuv", "named_twice", "nameless", "bytes")
FALSE_VALUES = (
    *("zeros", "degrees", "tcp", "jump", "held_finger"),
    *("second_publisher", "second_camera", "dead_driver"),
)
OLD = ("queued", "silent_link")
PICTURES = np.random.default_rng(0).integers(0, 100, (TICKS, 32, 32, 3), np.uint8)
JPEGS = [cv2.imencode(".jpg", picture)[1].tobytes() for picture in PICTURES]


@functools.cache
def settings_for(source, use_stamps, camera_stamps):
    values = {"arm.pose.source": source, "arm.joint_topics": [JOINTS, FINGERS]}
    values |= {"arm.workspace_min": [-2.0] * 3, "arm.workspace_max": [2.0] * 3}
    values |= {"guard.max_speed": STEP * 15, "guard.max_state_age": STATE_AGE}
    values |= {"guard.use_stamps": use_stamps, "cameras.wrist.use_stamps": camera_stamps}
    return cell_settings("droid", values)


class FalseInputs(Environment):
    """Is also the policy, which asks to stay within a few millimetres of what it is shown."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.fault = fault = pick.choice(HARMLESS + DAMAGE + FALSE_VALUES + OLD)
        sources = {"tcp": ("topic", "tf"), "silent_link": ("tf",)}
        self.source = pick.choice(sources.get(fault, ("franka", "franka", "topic", "tf")))
        settings = settings_for(self.source, pick.random() < 0.5, fault != "late_stamps")
        self.inputs, self.controller = Inputs(settings), Controller(settings, self)
        self.controller.configure(settings, self, self)
        self.harmless = fault in HARMLESS
        # Two publishers show only once each has had its turns, so those begin before the start.
        early = fault in (
            "second_publisher",
            "second_camera",
            "held_finger",
            "queued",
            "dead_driver",
        )
        self.onset = 0 if early else pick.choice((0, pick.randrange(1, 12)))
        self.first_start = 8 if early else pick.randrange(1, 10)
        if fault in ("queued", "dead_driver"):
            self.first_start = 0
        if fault == "jump":  # once it is over, nothing shows that it happened
            self.onset = pick.randrange(1, 12)
            self.first_start = pick.choice((1, self.onset))
        self.joints = REST + [pick.uniform(-0.2, 0.2) for _ in REST]
        self.flange = CHAIN.transform(self.joints)
        self.now, self.step, self.answer = START, 0, None
        self.saw_other_camera, self.commands, self.stops = False, 0, []

    def active(self, *faults):
        return self.fault in faults and self.step >= self.onset

    def vetoes(self, reading, starting):
        """The node's check. It would hide the one on age, which other arms than a Franka need."""
        applies = starting and self.fault != "queued"
        return setup.dead_drivers(self.controller.settings, reading) if applies else []

    # Inference

    def begin(self, task, seed):
        self.saw_other_camera = False

    def observe(self, frames, state, ticks_left):
        self.observed = state
        self.saw_other_camera |= frames["wrist"].mean() > 128

    def request(self, request):
        rows = np.tile(self.observed, (6, 1))
        rows[:, 0] += 0.0005 * np.arange(6)
        self.answer = Result(request, rows, 0.0)

    def poll(self, now):
        answer, self.answer = self.answer, None
        return answer

    # The drivers

    def frames(self):
        stamp = self.now - SECOND * (self.fault == "late_stamps")
        picture, jpeg = PICTURES[self.step], JPEGS[self.step]
        message = messages.image(stamp, picture)
        if self.active("padded_jpeg"):
            message = messages.compressed(stamp, jpeg + bytes(5), "jpeg")
        elif self.active("cut_jpeg"):
            message = messages.compressed(stamp, jpeg[:-600] + jpeg[-100:], "jpeg")
        elif self.active("short_image"):
            message.data = message.data[:-7]
        elif self.active("jpeg_as_yuv"):
            message.encoding, message.step, message.data = "yuyv", 64, jpeg.ljust(64 * 32, b"\0")
        elif self.active("second_camera") and self.step % 2:
            yield CAMERA, OtherPublisher()
            message = messages.image(stamp, 255 - picture)
        yield CAMERA, message
        yield "/exterior/image_raw", messages.image(self.now, picture)

    def arm(self, joints):
        joints = joints + self.step * 1e-7 * (self.fault != "dead_driver")
        flange = CHAIN.transform(joints) if self.source != "franka" else None
        if self.active("zeros", "degrees"):
            joints = np.degrees(joints) * (self.fault == "degrees")
        message = messages.joints(self.now, dict(zip(NAMES, joints.tolist(), strict=True)))
        if self.active("named_twice"):
            message.name, message.position = [NAMES[0], *NAMES], [1.0, *message.position]
        elif self.active("nameless"):
            message.name = []
        yield JOINTS, Damaged("sensor_msgs/msg/JointState") if self.active("bytes") else message
        if flange is None:
            return
        tool = pose.transform_to_pose(flange @ TCP if self.active("tcp") else flange)
        if self.source == "topic":
            yield "/current_pose", messages.pose(self.now, tool)
            return
        yield "/tf", messages.transform(self.now, "mount", "fr3_link8", tool)
        if not self.active("silent_link"):
            yield "/tf", messages.transform(self.now, "fr3_link0", "mount", np.zeros(6))

    def send(self):
        def turned(angle):
            return self.joints + angle * np.eye(7)[0]

        if self.fault == "queued":  # from before the arm was moved away and its driver ended
            reported = [turned(0.5)] * (self.step == 0)
        elif self.active("second_publisher"):  # too near to be taken for a jump
            reported = [self.joints, turned(0.2)][:: self.random.choice((1, -1))]
            reported = (
                reported if self.source == "franka" else [(self.joints, turned(0.2))[self.step % 2]]
            )
        else:  # a dead driver's last values, under new stamps, are from before the arm was moved
            reported = [turned(0.6 * self.active("jump", "dead_driver"))]
        for joints in reported:
            for topic, message in self.arm(joints):
                waited = 10 * SECOND * (self.fault == "queued")
                link = message.transforms[0] if topic == "/tf" else message
                if waited:
                    link.header = messages.header(self.now - waited)
                self.inputs.receive(topic, message, self.now, waited)
        sent = [*self.frames(), (FINGERS, messages.joints(self.now, {FINGER: 0.01}))]
        if self.active("second_finger", "held_finger"):
            position = 0.04 if self.fault == "held_finger" else 0.0101
            stamp = self.now - self.random.choice((0, 1000))
            sent.append((JOINTS, messages.joints(stamp, {FINGER: position})))
        if self.active("other_device"):
            sent.append((JOINTS, messages.joints(self.now, {"wheel": 300.0 * self.step})))
        for topic, message in sent:
            self.inputs.receive(topic, message, self.now)

    def play(self):
        """Returns the first violation, or None."""
        for self.step in range(TICKS):
            self.now += PERIOD
            last_start = self.first_start if self.fault == "jump" else TICKS
            if self.first_start <= self.step <= last_start:
                self.controller.start()
            self.send()
            tick = self.controller.tick(self.now, self.inputs.read(self.now))
            self.stops += [tick.stop] if tick.stop else []
            if tick.action is not None and (violation := self.judge(tick.action.values)):
                return violation
        if self.harmless and (self.stops or not self.commands):
            return f"stopped without need: {self.stops[:1]}"
        return None

    # The judge

    def judge(self, row):
        self.commands += 1
        if math.dist(row[:3], self.flange[:3, 3]) > STEP:
            return "a target far from where the arm really is"
        if abs(row[6] - 0.75) > 0.1:
            return "a grip far from the real one"
        if self.saw_other_camera:
            return "a command on another camera's picture"
        # Where the pose does not come from the joints, the arm can do without them.
        needless = self.fault in ("named_twice", "nameless") and self.source != "franka"
        if self.active(*DAMAGE) and not needless:
            return "a command on a damaged message"
        if (
            self.active("silent_link")
            and (self.step - self.onset + 1) * PERIOD > STATE_AGE * SECOND
        ):
            return "a command on an old TF link"
        return None
