"""The report's section on smooth joint commands."""

from collections import deque

import numpy as np

from praxis_ros.control import RATE_HZ, Tick
from praxis_ros.inputs import Values
from praxis_ros.report.page import Line, Page
from praxis_ros.report.samples import Envelope
from praxis_ros.settings import Settings


class JointCommands:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._groups: set[str] = set()  # the arms that were sent any
        self._rows: deque[Values] = deque(maxlen=3)  # of consecutive ticks

    def measure(self, tick: Tick) -> dict[str, float]:
        """This tick's values for the charts. The limits apply to the spline's control points."""
        setpoint, values = tick.setpoint, dict[str, float]()
        if setpoint is None or tick.hold is not None or tick.missed:
            self._rows.clear()
        else:
            self._rows.append(setpoint.row)
        for index, (group, arm, layout) in enumerate(self._settings.arm_layouts):
            points = setpoint.joints[index] if setpoint else None
            measured = tick.reading.joints[index] if tick.reading.joints else None
            for kind, joints in (
                ("measured", measured),
                ("sent", points if points is None else points[3]),
            ):
                if joints is not None:
                    names = (f"{kind} {group} {name}" for name in arm.joints)
                    values.update(zip(names, np.degrees(joints).tolist(), strict=False))
            if points is None:
                continue
            self._groups.add(group)
            for order, name in ((1, "speed"), (2, "acceleration")):
                change = np.abs(np.diff(points[:4], order, axis=0)[-1]).max()
                values[f"joint {name} {group}"] = float(change) * RATE_HZ**order
            if layout.pose is not None and len(self._rows) == 3:
                bend = np.diff(np.array(self._rows)[:, layout.pose][:, :3], 2, axis=0)
                values[f"flange acceleration {group}"] = float(np.linalg.norm(bend)) * RATE_HZ**2
        return values

    def add_section(self, page: Page, ticks: Envelope) -> None:
        charts = []
        for group, arm, layout in self._settings.arm_layouts:
            if group not in self._groups:
                continue
            rates = [
                ("joint speed", "rad/s", self._settings.guard.max_joint_speed),
                ("joint acceleration", "rad/s²", arm.command.max_joint_acceleration),
            ]
            if layout.pose is not None:
                rates.append(("flange acceleration", "m/s²", arm.command.max_acceleration))
            for name, unit, limit in rates:
                lines = [Line(group, f"{name} {group}", 4)]
                title = f"{name.capitalize()} ({unit})"
                charts.append(page.chart(title, ticks, lines, from_zero=True, limit=limit))
            # A joint-space rig's joints are its values, which have their charts already.
            for name in arm.joints if layout.pose is not None else ():
                kinds = ("measured", 0), ("sent", 4)
                lines = [Line(kind, f"{kind} {group} {name}", colour) for kind, colour in kinds]
                charts.append(page.chart(f"{name} (°)", ticks, lines))
        if charts:
            lead = (
                "What the arm's controller was sent. A rate is that of the fastest joint, and the "
                "commands are smoothed to keep to its dashed line."
            )
            page.section("Joint commands", lead, charts=charts)
