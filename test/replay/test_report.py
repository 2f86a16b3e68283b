import re

import cv2
import numpy as np
import pytest
from support import bags
from support.bags import START_NS, episode_messages, made_up_rows, write_bag
from support.browser import open_page
from support.cell import Cell, cell_settings
from support.manifests import encoded_task, policy_settings
from support.replay import actions_of, report_data

from praxis_ros.bundle.writer import add_tasks
from praxis_ros.control import Cause
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.report import episodes_page
from praxis_ros.inference.endpoint import Description
from praxis_ros.recording.journal import Run
from praxis_ros.report import Trace, run_page
from praxis_ros.report.samples import Envelope, Subsample

MARKUP = '</script><img src=x onerror="document.title=1"><!-- & <b>bold</b>'


def line(data, chart, name):
    found = next(line for line in data["charts"][chart]["lines"] if line["name"] == name)
    return np.array(found["low"], float)


def test_a_browser_draws_the_report_and_users_text_is_escaped(tmp_path, bundle, replay):
    add_tasks(bundle.path, [encoded_task(MARKUP)])

    def messages():
        for time, topic, message in episode_messages(made_up_rows(90)):
            if topic == "/joint_states":  # a stream's name holds its topic and its joints' names
                finger = bags.joint_state([MARKUP], message.position[-1:], time)
                yield time, topic, finger
            if not (topic == "/wrist/image_raw" and 2e9 < time - START_NS < 3e9):
                yield time, topic, message

    bag = write_bag(tmp_path / "bag", messages()).rename(tmp_path / "<i>bag")
    output = replay(bag, "--task", MARKUP, "--set", f"arm.gripper.joint={MARKUP}")
    page, console = open_page(output / "report.html", tmp_path / "page.png", (1280, 2600))

    assert console == []  # no script error, and nothing that the page's policy had to block
    assert 'data-painted="15"' in page  # 13 charts, the canvas and the path
    markup = re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
    assert "<img src=x" not in markup
    assert "<i>" not in markup
    assert markup.count("&lt;b&gt;bold&lt;/b&gt;") >= 5  # title, heading, legend and two tables
    assert "/wrist/image_raw is 0.33 s old" in markup
    assert not re.search(r"(src|href)=\"(?!data:)|url\(|https?:", markup)
    blue, _, red = cv2.imread(str(tmp_path / "page.png"))[1300:].astype(int).transpose(2, 0, 1)
    assert (blue - red > 100).sum() > 3000  # the predicted lines
    assert (red - blue > 60).sum() > 1000  # the stop and the limits


@pytest.mark.parametrize("width", [400, 1280])
def test_nothing_overflows_an_evaluations_page(tmp_path, width):
    causes = [cause for cause in Cause if cause.is_fault]
    episodes = [
        EpisodeResult(number, "Wave " * 30, None, 0.0, 1.0, cause, False, "/topic" * 40)
        for number, cause in enumerate(causes)
    ]
    (tmp_path / "page.html").write_text(episodes_page("Title", "", episodes), "utf-8")
    page, _ = open_page(tmp_path / "page.html", tmp_path / "page.png", (width, 1200))
    assert f"<b>{len(causes)}</b>stops: 1&nbsp;" in page
    margin = cv2.imread(str(tmp_path / "page.png"))[:, -10:]
    assert (margin == margin[0, 0]).all()


def test_the_charts_hold_the_actions_the_seams_and_the_ages(tmp_path, replay):
    late = ((t + 40_000_000, topic, m) for t, topic, m in episode_messages(made_up_rows(120)))
    output = replay(write_bag(tmp_path / "bag", late))
    data, actions = report_data((output / "report.html").read_text()), actions_of(output)
    np.testing.assert_allclose(line(data, 2, "predicted"), 1000 * actions[:, 1], rtol=1e-4)
    steps = 1000 * np.linalg.norm(np.diff(actions[:, 1:4], axis=0), axis=1)
    seams = line(data, 0, "seam")
    assert np.flatnonzero(np.isfinite(seams)).tolist() == [21, 45, 69, 93, 117]
    np.testing.assert_allclose(seams[[21, 45]], steps[[20, 44]], rtol=1e-3)
    np.testing.assert_allclose(line(data, 9, "/wrist/image_raw"), 40, atol=0.01)
    roll = line(data, 5, "recorded")  # it crosses 180°, where the state itself wraps
    assert np.ptp(np.sign(actions[:, 4])) == 2
    assert np.abs(np.diff(roll)).max() < 1


def test_a_long_run_gives_a_report_of_bounded_size(bundle, monkeypatch):
    monkeypatch.setattr(Envelope.__init__, "__defaults__", (64,))
    monkeypatch.setattr("praxis_ros.report.trace.MAX_PATH_POINTS", 64)
    monkeypatch.setattr("praxis_ros.report.trace.MAX_PICTURES", 8)
    cell = Cell(cell_settings("yam", {"max_episode_time": 0.0}))
    trace = Trace(cell.settings, policy_settings("yam", tile_height=32, tile_width=64))
    run = Run.of(cell.settings, Description.of(bundle), has_frames=False)
    cell.controller.start()
    sizes = []
    for count in (256, 1024 - 256):
        for tick in cell.run(count):
            trace.add(tick, [None, None])
        sizes.append(len(run_page(trace, run, "", [])))
    assert trace.statistics.actions > 800
    assert sizes[1] < 1.1 * sizes[0]


def test_an_envelope_keeps_every_extreme():
    random = np.random.default_rng(0)
    for count in (1, 16, 17, 1000):
        values = random.normal(size=count)
        envelope = Envelope(period=1, size=16)
        for time, value in enumerate(values):
            envelope.add(time, {"a": value, "b": np.nan})
        slots = [values[int(start) :][: envelope.stride] for start in envelope.times()]
        assert sum(map(len, slots)) == count
        assert len(slots) <= 16
        assert envelope.column("a").T.tolist() == [[min(slot), max(slot)] for slot in slots]
        assert np.isnan(envelope.column("b")).all()


def test_a_subsample_keeps_evenly_spaced_items():
    subsample = Subsample(size=10)
    for number in range(1000):
        subsample.offer(lambda number=number: number)
    assert subsample.items == list(range(0, 1000, 128))
