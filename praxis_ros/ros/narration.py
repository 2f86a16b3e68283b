"""What the log says of a session's episodes and settings."""

from praxis_ros.control import Cause, Phase, Tick
from praxis_ros.inputs import Values
from praxis_ros.ros.log import Log
from praxis_ros.ros.session import Session
from praxis_ros.settings.rules import settings_warnings

MOTION_CAUSES = (Cause.SPEED, Cause.WORKSPACE, Cause.NOT_FOLLOWING)


class Narration:
    def __init__(self, session: Session, log: Log) -> None:
        self._session, self._log = session, log
        self._fault: Cause | None = None
        self._warnings: set[str] = set()
        self._taken_over = False
        for notice in session.description.notices:
            log.warning(notice)
        self._warn_of_settings(None)

    def tick(self, tick: Tick) -> None:
        session, log = self._session, self._log
        if tick.changes:
            log.info(f"set {', '.join(f'{k} to {v!r}' for k, v in tick.changes.items())}")
        if tick.begins:
            settings = session.settings
            manner = " (dry run)" * settings.dry_run
            manner += f" (slowdown {settings.schedule.slowdown})" * (settings.schedule.slowdown > 1)
            log.info(f"episode {tick.episode}{manner}: task {session.task!r}, seed {tick.seed}")
        if tick.begins or tick.changes:  # joint limits on a topic are known only now
            self._warn_of_settings(tick.reading.joint_limits)
        if tick.taken_over != self._taken_over:
            self._taken_over = tick.taken_over
            log.info("a person has the arm" if tick.taken_over else "the arm was handed back")
        if tick.note is not None:
            log.warning(tick.note)
        if tick.stop is not None:
            loops = tick.stop.cause is Cause.CLOCK_JUMP and tick.phase is Phase.STARTING
            if loops or not tick.stop.cause.is_fault:
                log.info(f"stopped: {tick.stop.text}")
            else:
                log.error(f"stopped: {tick.stop}")
            scatters = session.description.synthetic and tick.stop is not tick.veto
            if tick.stop.cause in MOTION_CAUSES and scatters:
                log.info("synthetic weights scatter; for a simulator, use config/synthetic.yaml")

    def waiting(self) -> None:
        controller = self._session.controller
        fault = controller.input_fault if controller.phase is Phase.STARTING else None
        if fault is not None and fault.cause is not self._fault:
            self._log.warning(f"waiting to start: {fault}")
        self._fault = fault.cause if fault else None

    def _warn_of_settings(self, joint_limits: Values | None) -> None:
        for warning in settings_warnings(self._session.settings, joint_limits):
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._log.warning(warning)
