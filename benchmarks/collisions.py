"""Seeded chunks, many aimed at a fault, against the checks that run before a chunk moves the arm.

    python benchmarks/collisions.py ARM.urdf --base base_link --tool tool0 --chunks 2500

The URDF is of a bare arm, to which a Franka Hand's boxes are added. Every chunk is played, stopped
or not, and judged on MuJoCo's own import of that URDF, ten times a tick and without a margin.
"""

import argparse
import collections
import json
import re
import time
from pathlib import Path

import mujoco
import numpy as np

from praxis_ros.control.clock import RATE_HZ
from praxis_ros.inputs import Reading
from praxis_ros.motion import spline, table
from praxis_ros.motion.collisions import FINGER_DEPTH
from praxis_ros.motion.inverse_kinematics import LIMIT_MARGIN, METRES_A_RADIAN, MISSED
from praxis_ros.motion.planner import Planner
from praxis_ros.motion.shapes import find_mesh
from praxis_ros.rigs import kinematics, pose
from praxis_ros.settings import make_settings

ROWS, SAMPLES_A_TICK = 24, 10
BOXES = np.array([[[0.3, 0.25, 0], [0.5, 0.4, 0.3]], [[0.2, -0.45, 0.35], [0.6, -0.25, 0.36]]])
AIMS = ("anywhere", "table", "box", "itself", "limit", "singularity")


def with_hand(urdf: str, tool: str) -> str:
    def link(name: str, size: str, centre: str) -> str:
        shape = f'<origin xyz="{centre}"/><geometry><box size="{size}"/></geometry>'
        return f'<link name="{name}"><collision>{shape}</collision></link>'

    parts = link("palm", "0.06 0.2 0.06", "0 0 0.035")
    parts += f'<joint name="palm" type="fixed"><parent link="{tool}"/><child link="palm"/></joint>'
    for name, side, mimic in (("left", 1, ""), ("right", -1, '<mimic joint="left"/>')):
        parts += link(name, "0.016 0.008 0.047", f"0 {0.004 * side} 0.0885") + (
            f'<joint name="{name}" type="prismatic"><parent link="palm"/><child link="{name}"/>'
            f'<axis xyz="0 {side} 0"/><limit lower="0" upper="0.04" velocity="1"/>{mimic}</joint>'
        )
    return urdf.replace("</robot>", parts + "</robot>")


class Judge:
    def __init__(self, urdf: str, settings, posture) -> None:
        self._arm, self._guard = settings.arms["arm"], settings.guard
        urdf = re.sub(r"<visual\b.*?</visual>", "", urdf, flags=re.S)
        urdf = re.sub(r'(?<=filename=")package://[^"]*', lambda m: str(find_mesh(m[0])), urdf)
        spec = mujoco.MjSpec.from_string(urdf)
        spec.compiler.fusestatic, spec.strippath = False, False
        spec.compiler.boundmass = spec.compiler.boundinertia = 1e-3
        spec.compiler.balanceinertia = True
        base, kinds = spec.body(self._arm.base_frame), mujoco.mjtGeom
        base.add_geom(name="table", type=kinds.mjGEOM_BOX, size=(3, 3, 1), pos=(0, 0, -1))
        for low, high in BOXES:
            base.add_geom(type=kinds.mjGEOM_BOX, size=(high - low) / 2, pos=(low + high) / 2)
        self._model = model = spec.compile()
        self._data, self._tool = mujoco.MjData(model), model.body(self._arm.tool_frame).id
        self._joints = [model.joint(name).id for name in self._arm.joints]
        self._fingers = [model.joint(name).id for name in ("left", "right")]
        self._depths = np.zeros((model.ngeom, model.ngeom))  # that count as a contact
        is_finger = np.isin(model.geom_bodyid, [model.body(name).id for name in ("left", "right")])
        self._depths[model.geom("table").id, is_finger] = -FINGER_DEPTH
        self._depths[np.ix_(is_finger, is_finger)] = -np.inf
        self._place(posture)
        self._depths[self._data.contact.geom1, self._data.contact.geom2] = -np.inf  # by design
        self._depths = np.minimum(self._depths, self._depths.T)

    def _place(self, joints) -> None:
        self._data.qpos[self._joints], self._data.qpos[self._fingers] = joints, 0.04
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_collision(self._model, self._data)

    def touches(self, joints) -> bool:
        self._place(joints)
        contact = self._data.contact
        return bool((contact.dist < self._depths[contact.geom1, contact.geom2]).any())

    def verdict(self, path, targets) -> str:
        """`targets` are the policy's flange poses, and `path` the joints that they lead to."""
        if any(map(self.touches, path)):
            return "contact"
        low, high = self._model.jnt_range[self._joints].T
        if np.minimum(path - low, high - path).min() < 0:
            return "beyond a limit"
        if np.minimum(path - low, high - path).min() < 1.01 * LIMIT_MARGIN:
            return "limit"
        if table.depth_below_table(self._arm, targets, 0).max() > self._guard.max_table_depth:
            return "deep"
        jacobian, least = np.zeros((6, self._model.nv)), np.inf
        for joints in path[::2]:
            self._place(joints)
            mujoco.mj_comPos(self._model, self._data)
            mujoco.mj_jacBody(self._model, self._data, jacobian[:3], jacobian[3:], self._tool)
            scaled = jacobian[:, self._joints] * np.repeat([1, METRES_A_RADIAN], 3)[:, None]
            least = min(least, np.linalg.svd(scaled, compute_uv=False)[-1])
        if least < self._guard.min_singular_value:
            return "singular"
        end = table.lifted(self._arm, targets[-1], 0)[:3, 3]
        is_short = np.linalg.norm(self._data.xpos[self._tool] - end) > 2 * MISSED
        return "unreachable" if is_short else "clear"


class Trial:
    def __init__(self, urdf: str, base: str, tool: str, posture, checks: bool = True) -> None:
        self.urdf, self.posture = with_hand(urdf, tool), np.array(posture)
        robot = kinematics.parse_urdf(self.urdf)
        self.chain = robot.chain(base, tool)
        self.lower, self.upper, _ = robot.limits(self.chain.joint_names)
        arm = {"joints": [*self.chain.joint_names], "base_frame": base, "tool_frame": tool}
        arm |= {"pose.source": "description", "command.type": "joint_trajectory"}
        arm |= {"gripper.joint": "left", "table_height": 0.0, "boxes": BOXES.ravel().tolist()}
        values = {f"arm.{name}": value for name, value in arm.items()}
        self.settings = make_settings(values | {"guard.check_collisions": checks})
        self.judge = Judge(self.urdf, self.settings, self.posture)

    def chunk(self, random, aim: str):
        """Joints that touch nothing, and rows that lead from there in a straight line."""
        while True:
            joints = self.posture + random.normal(0, 0.45, len(self.posture))
            if aim == "limit":
                joint = random.integers(len(joints))
                side = random.choice([-1, 1])
                limit = (self.lower if side < 0 else self.upper)[joint]
                joints[joint] = limit - side * random.uniform(0.05, 0.4)
            start = self.chain.transform(joints)
            is_inside = (joints > self.lower + 0.03).all() and (joints < self.upper - 0.03).all()
            if is_inside and start[2, 3] > 0.13 and not self.judge.touches(joints):
                break
        here = start[:3, 3]
        goal = {
            "table": here * (1, 1, 0) + random.normal(0, 0.05, 3),
            "box": random.uniform(*BOXES[random.integers(len(BOXES))]),
            "itself": np.array([0, 0, random.uniform(0.1, 0.5)]),
            "singularity": 2 * here,
        }.get(aim, here + random.normal(0, 0.2, 3))
        move = (goal - here) * random.uniform(0.3, 1)
        move /= max(1, np.linalg.norm(move) / 0.5)  # at most 0.31 m/s
        parts = np.arange(1, ROWS + 1)[:, None] / ROWS
        targets = np.tile(start, (ROWS, 1, 1))
        targets[:, :3, 3] += parts * move
        turns = pose.rotation_vector_to_matrix(parts * random.normal(0, 0.3, 3))
        targets[:, :3, :3] = turns @ start[:3, :3]
        return joints, targets

    def play(self, joints, targets):
        """The cause that stops the chunk, the seconds to find it, and the joints if none did."""
        rows = np.column_stack([pose.transform_to_pose(targets), np.zeros(ROWS)])
        state = np.append(self.chain.pose(joints), 0)
        reading = Reading({}, state, (), urdfs=(self.urdf,), joints=(joints,))
        planner, path, begun = Planner(self.settings, RATE_HZ), [], time.process_time()
        faults = planner.plan(rows, reading).faults
        seconds, remaining = time.process_time() - begun, iter(rows)
        while setpoint := planner.propose(next(remaining, None)):
            planner.commit(setpoint)
            for part in np.arange(SAMPLES_A_TICK) / SAMPLES_A_TICK:
                path.append(spline.sample(setpoint.joints[0], part)[0])
            planner.advance(0)
        cause = min(faults, key=lambda fault: fault.row).cause if faults else None
        return cause, seconds, np.array(path)

    def run(self, count: int, seed: int = 0) -> dict:
        random, found, times = np.random.default_rng(seed), collections.Counter(), []
        for number in range(count):
            joints, targets = self.chunk(random, AIMS[number % len(AIMS)])
            cause, seconds, path = self.play(joints, targets)
            found[self.judge.verdict(path, targets), cause] += 1
            times.append(seconds)
        clear = sum(count for (verdict, _), count in found.items() if verdict == "clear")
        return {
            "contacts": sum(count for (verdict, _), count in found.items() if verdict == "contact"),
            "missed": found["contact", None] + found["beyond a limit", None],
            "clear": clear,
            "clear_but_stopped": clear - found["clear", None],
            "plan_ms_median_p99": np.percentile(times[1:], [50, 99]).round(5).dot(1e3).tolist(),
            "verdict_and_stop": {f"{a}, {b}": count for (a, b), count in found.most_common()},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urdf", type=Path)
    parser.add_argument("--base", default="base_link")
    parser.add_argument("--tool", default="tool0")
    parser.add_argument("--posture", type=float, nargs="+", default=(0, -1.6, 1.7, -1.7, -1.6, 0))
    parser.add_argument("--chunks", type=int, default=2500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-checks", action="store_true", help="guard.check_collisions: false")
    options = parser.parse_args()
    frames = options.base, options.tool
    trial = Trial(options.urdf.read_text(), *frames, options.posture, not options.no_checks)
    print(json.dumps(trial.run(options.chunks, options.seed), indent=1))


if __name__ == "__main__":
    main()
