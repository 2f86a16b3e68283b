import json

import pytest
from support import built

from praxis_ros.cli import main

SMALL = ["--rounds=1", "--chunks=1", "--reaction-chunks=1", "--accuracy-chunks=2"]


@pytest.mark.usefixtures("tiny_bundle")  # it fills the program cache
@pytest.mark.slow
def test_one_command_synthesises_exports_and_measures(tmp_path, capsys):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    synthetic = ["--synthetic=tiny", "--backend=cpu", f"--keep={tmp_path}"]
    assert main(["bench", *synthetic, f"--json={first}", *SMALL]) == 0
    table, report = capsys.readouterr().out, json.loads(first.read_text())
    assert "SYNTHETIC" in table
    assert "synthetic moving frames and states, at 1280x720" in table
    assert f"{report['timing']['lerobot']['median_ms']:.1f}" in table
    assert 0 < report["accuracy"]["bundle"]["max"] < 1e-3
    assert report["reaction"]["same_actions"]
    assert report["routing"]["fewest_experts_used"] == 8
    assert 0.01 < report["timing"]["bundle"]["load_host_gib"] < 4
    assert "PROJECTION, not measured" in table
    assert report["export"]["host_gib"] > 0.1

    again = ["bench", f"--bundle={tmp_path / 'bundle'}", "--only=accuracy", f"--reuse={first}"]
    assert main([*again, f"--json={second}", *SMALL]) == 0
    assert json.loads(second.read_text())["accuracy"] == report["accuracy"]
    assert main(again) == 2
    assert "fewer than 32 chunks" in capsys.readouterr().err


@pytest.mark.slow
def test_the_projection_alone_exports_nothing(tmp_path, capsys):
    words = ["--synthetic=tiny", "--only=projection", f"--keep={tmp_path}"]
    assert main(["bench", *words, f"--json={tmp_path / 'report.json'}"]) == 0
    assert "PROJECTION, not measured" in capsys.readouterr().out
    assert "nvfp4" in json.loads((tmp_path / "report.json").read_text())["projection"]["formats"]
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "need --checkpoint"),
        (["--only=timing", "--json={folder}/kept.json"], "already exists"),
        (["--only=timing", "--data={folder}"], "no .mp4"),
        (["--only=timing", "--task=Juggle"], "has no task"),
        (["--only=accuracy", "--reuse={folder}/kept.json"], "not a report"),
        (["--checkpoint={yam}"], "was not exported from"),
    ],
)
def test_mistakes_are_refused(tiny_bundle, tmp_path, capsys, words, message):
    (tmp_path / "kept.json").write_text("{}")
    words = [word.format(folder=tmp_path, yam=built.checkpoint("yam")) for word in words]
    assert main(["bench", f"--bundle={tiny_bundle}", *words]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "kept.json").read_text() == "{}"
