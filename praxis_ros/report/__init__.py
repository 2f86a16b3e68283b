"""One HTML file that shows a run. Its size is bounded however long the run was."""

from praxis_ros.report.run_page import report_recording, run_page
from praxis_ros.report.trace import Trace

__all__ = ["Trace", "report_recording", "run_page"]
