import csv

import numpy as np
import pytest
from support import bags
from support.bags import episode_messages, made_up_rows, write_bag
from support.browser import open_page
from support.replay import ChecksumPolicy, praxis, small_bundle, summary_of

from praxis_ros.rigs import pose


@pytest.fixture
def compare(tmp_path, bundle, monkeypatch):
    """Compares `bundle` with one that has another default seed and whose rows pass `change`."""
    bag = write_bag(tmp_path / "bag", episode_messages(made_up_rows(69)))
    predict = ChecksumPolicy.predict

    def run(change, *options, rig="droid"):
        def changed(self):
            rows = predict(self).astype(float)
            return change(rows) if self.settings.seed == 77 else rows

        monkeypatch.setattr(ChecksumPolicy, "predict", changed)
        other = small_bundle(tmp_path / "other", rig, seed=77).path
        paths = ["--bundle", bundle.path, "--against", other, "--output", tmp_path / "output"]
        return praxis("compare", bag, *paths, *options), tmp_path / "output"

    return run


def nudge(rows):
    """Row 5 is off by 5 mm, 1.5 degrees and 0.04 of the gripper."""
    turn = pose.rotation_vector_to_matrix(np.radians(1.5) * np.array([0.6, 0.0, 0.8]))
    rows[5, :3] += (0.003, 0.0, -0.004)
    rows[5, 3:6] = pose.matrix_to_rpy(turn @ pose.rpy_to_matrix(rows[5, 3:6]))
    rows[5, 6] += 0.04
    return rows


def test_both_bundles_get_the_same_observations_and_noise(compare):
    status, output = compare(lambda rows: rows, "--max-mm", 0, "--max-degrees", 0)
    summary = summary_of(output)
    assert (status, summary["passed"], summary["chunks"]) == (0, True, 3)
    assert [found["max"] for found in summary["differences"].values()] == [0, 0, 0]


def test_differences_come_in_millimetres_degrees_and_gripper_fraction(compare, tmp_path):
    status, output = compare(nudge)
    found = summary_of(output)["differences"]
    assert status == 0
    assert {name: found[name]["max"] for name in found} == pytest.approx(
        {"millimetres": 5, "degrees": 1.5, "gripper": 0.04}
    )
    assert found["millimetres"]["mean"] == pytest.approx(3 * 5 / 69)
    with (output / "differences.csv").open() as file:
        rows = list(csv.DictReader(file))
    off = [(row["chunk"], row["row"]) for row in rows if float(row["millimetres"]) > 0]
    assert (len(rows), off) == (69, [("0", "5"), ("1", "5"), ("2", "5")])
    page, console = open_page(output / "report.html", tmp_path / "page.png")
    assert console == []
    assert 'data-painted="10"' in page


@pytest.mark.parametrize(
    "threshold", [("--max-mm", 4.9), ("--max-degrees", 1.4), ("--max-gripper", 0.03)]
)
def test_each_threshold_decides_the_exit_status(compare, capsys, threshold):
    assert compare(nudge, *threshold)[0] == 1
    assert capsys.readouterr().out.count("over") == 1


def test_nan_never_passes(compare):
    def spoil(rows):
        rows[3, 0] = np.nan
        return rows

    status, output = compare(spoil, "--max-mm", 1e9)
    assert (status, summary_of(output)["rows_not_finite"]) == (1, 3)


def test_chunks_of_different_lengths_are_compared_in_their_common_rows(compare):
    _, output = compare(lambda rows: nudge(rows)[:21])
    rows = [line.split(",") for line in (output / "differences.csv").read_text().split()[1:]]
    assert {int(row[3]) for row in rows} == set(range(21)) and float(rows[5][4]) == pytest.approx(5)


def test_bundles_for_different_robots_are_refused(compare, capsys):
    status, output = compare(nudge, rig="so101")
    assert (status, output.exists()) == (2, False)
    assert "cannot be compared" in capsys.readouterr().err


def test_a_real_bundle_equals_itself(tmp_path, data_dir, tiny_bundle):
    bag = write_bag(tmp_path / "bag", episode_messages(bags.droid_rows(data_dir, 22)))
    paths = ["--bundle", tiny_bundle, "--against", tiny_bundle, "--output", tmp_path / "output"]
    assert praxis("compare", bag, *paths, "--max-mm", 0) == 0
    assert summary_of(tmp_path / "output")["chunks"] == 2
