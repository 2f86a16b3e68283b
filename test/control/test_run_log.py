import csv
import gc
import json
import sys

import pytest
from support import messages
from support.cell import Cell, cell_settings

from praxis_ros.control import PERIOD, RunLog, Statistics
from praxis_ros.errors import PraxisError
from praxis_ros.outputs import MessageBuilder


def test_the_files_hold_every_action_and_the_rate_while_moving(tmp_path):
    cell = Cell(latency=1.0)
    log = RunLog(tmp_path, cell.settings.rig)
    cell.controller.start()
    ticks = cell.run(80) + [cell.tick([]) for _ in range(5)]
    for tick in ticks:
        log.add(tick)
    summary = log.close(torch_loaded=False)

    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert (summary["actions"], summary["chunks"], summary["rate_hz"]) == (45, 2, 15.0)
    assert summary["stop_counts"] == {"stale_input": 1} and summary["torch_loaded"] is False
    header, first, *rest = csv.reader((tmp_path / "actions.csv").read_text().splitlines())
    assert header == ["time", "x", "y", "z", "roll", "pitch", "yaw", "gripper"] and len(rest) == 44
    assert first[0] == "1700000001.000000005"
    assert list(map(float, first[1:])) == pytest.approx(ticks[15].action.values, rel=1e-8)

    with pytest.raises(PraxisError, match="exists already"):
        RunLog(tmp_path, cell.settings.rig)


def test_a_stops_elapsed_time_goes_on_when_the_clock_goes_back():
    cell, statistics = Cell(), Statistics()
    cell.controller.start()
    ticks = cell.run(30)
    cell.now -= 100 * PERIOD
    for tick in ticks + cell.run(1):
        statistics.add(tick)
    [stop] = statistics.summary()["stops"]
    assert stop["time"] < ticks[0].time / 1e9
    assert stop["elapsed_s"] == 2.0


@pytest.mark.slow
def test_memory_is_flat_over_an_hour_of_simulated_time(tmp_path):
    values = {"schedule.mode": "overlap", "max_episode_time": 0.0}
    cell = Cell(cell_settings("so101", values), latency=0.5)
    log, builder = RunLog(tmp_path, cell.settings.rig), MessageBuilder(cell.settings, messages.make)
    cell.controller.start()
    blocks = []
    for minute in range(60):
        for _ in range(900):
            tick = cell.tick()
            builder.commands(tick)
            log.add(tick)
        if minute % 5 == 0:
            cell.controller.reset()
        if minute in (9, 59):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert log.close()["actions"] > 53_000
    assert blocks[1] - blocks[0] < 500  # one object kept for each chunk would make 3,750
