"""What the log says about episodes, stops and settings."""

from collections.abc import Callable

from praxis_ros.control import Cause, Phase, Tick
from praxis_ros.control.events import Permit
from praxis_ros.control.snapshot import Snapshot
from praxis_ros.inference.endpoint import Description
from praxis_ros.inputs import Values
from praxis_ros.recording.files import RunFiles
from praxis_ros.ros.log import Log
from praxis_ros.ros.publishers import Publishers
from praxis_ros.settings import Settings
from praxis_ros.settings.rules import settings_warnings
from praxis_ros.settings.shipped import shipped_config

MOTION_CAUSES = (Cause.SPEED, Cause.WORKSPACE, Cause.NOT_FOLLOWING)


class EventLog:
    def __init__(self, log: Log, description: Description, settings: Settings) -> None:
        self._log, self._synthetic = log, description.synthetic
        self._warnings: set[str] = set()
        self._last: dict[str, object] = {"takeover": False}  # by subject
        for notice in description.notices:
            log.warning(notice)
        self._warn_of_settings(settings, None)

    def tick(self, tick: Tick, settings: Settings, task: str) -> None:
        """What happens once, and may be over before the next snapshot."""
        log = self._log
        if tick.changes:
            log.info(f"set {', '.join(f'{k} to {v!r}' for k, v in tick.changes.items())}")
        if tick.begins:
            manner = " (dry run)" * settings.dry_run
            manner += f" (slowdown {settings.schedule.slowdown})" * (settings.schedule.slowdown > 1)
            log.info(f"episode {tick.episode}{manner}: task {task!r}, seed {tick.seed}")
        if tick.begins or tick.changes:  # joint limits on a topic are known only now
            self._warn_of_settings(settings, tick.reading.joint_limits)
        if (stop := tick.stop) is not None:
            loops = stop.cause is Cause.CLOCK_JUMP and tick.phase is Phase.STARTING
            if loops or not stop.cause.is_fault:
                log.info(f"stopped: {stop.text}")
            else:
                log.error(f"stopped: {stop}")
            scatters = self._synthetic and settings.rig.name == "droid" and stop is not tick.veto
            if stop.cause in MOTION_CAUSES and scatters:
                config = shipped_config("synthetic.yaml")
                log.info(f"synthetic weights scatter; for a simulator, use the limits of {config}")

    def state(self, snapshot: Snapshot, publishers: Publishers, files: RunFiles) -> None:
        log = self._log
        takeover = "a person has the arm" if snapshot.taken_over else "the arm was handed back"
        self._once("takeover", snapshot.taken_over, log.info, takeover)
        self._once("fallback", snapshot.fallback is None, log.warning, snapshot.fallback)
        encoding = snapshot.next_task and "encoding the task; the arm holds until that is done"
        self._once("next task", snapshot.next_task, log.info, encoding)
        self._once("task failure", snapshot.task_failure, log.error, snapshot.task_failure)
        if snapshot.permit is Permit.GRANTED and not snapshot.taken_over:
            problems = "; ".join(publishers.problems())
            self._once("outputs", problems, log.warning, problems)
        failure = files.failure and f"no more actions are logged: {files.failure}"
        self._once("actions", failure, log.error, failure)
        recorder = files.recorder
        status = recorder.status if recorder and not recorder.healthy else None
        self._once("recorder", status is None, log.warning, status)

    def waiting(self, snapshot: Snapshot) -> None:
        """Once a second, so that inputs that come at once are not reported as missing."""
        stop = next(iter(snapshot.input_faults), snapshot.delay)
        cause = stop.cause if stop and snapshot.phase is Phase.STARTING else None
        self._once("waiting", cause, self._log.warning, cause and f"waiting to start: {stop}")

    def _once(
        self, subject: str, value: object, write: Callable[[str], None], text: str | None
    ) -> None:
        """Write the text, if there is one, when the subject's value has changed."""
        if value != self._last.get(subject) and text:
            write(text)
        self._last[subject] = value

    def _warn_of_settings(self, settings: Settings, joint_limits: Values | None) -> None:
        for warning in settings_warnings(settings, joint_limits):
            if warning not in self._warnings:
                self._warnings.add(warning)
                self._log.warning(warning)
