"""Compatibility with `lerobot-export`: its option names, and the errors for its bundles."""

import json
import shlex
from pathlib import Path

import pytest

from export_tools import export
from praxis_ros import Policy
from praxis_ros.cli import main
from praxis_ros.errors import PraxisError

TASK = "-put Zoë's $cup; in\u00a0the bowl"


@pytest.fixture
def understood(monkeypatch, tmp_path):
    """What `praxis` asks of `export_bundle` for a command line."""

    def stop(*args, **kwargs):
        raise LookupError(args, kwargs)

    def parse(line):
        with pytest.raises(LookupError) as stopped:
            main(shlex.split(line)[1:])
        return stopped.value.args

    monkeypatch.setattr(export, "export_bundle", stop)
    monkeypatch.chdir(tmp_path)
    return parse


def write_their_bundle(folder, config=None, encoding="utf-8", **changes):
    manifest = {
        "format_version": 1,
        "backend": "executorch_cuda",
        "runtime": "executorch",
        "programs": {"velocity": {"file": "velocity.pte", "data": None}},
        "task": TASK,
    }
    folder.mkdir()
    (folder / "export.json").write_text(json.dumps(manifest | changes), encoding)
    if config is not None:
        (folder / "policy_config.json").write_text(json.dumps(config), encoding)
    return folder


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("executorch_xnnpack", "cpu"),
        ("executorch_cuda", "cuda"),
        ("executorch_tensorrt", "tensorrt"),
    ],
)
@pytest.mark.parametrize("weights", ["=true", "=True", " false", ""])
def test_lerobot_exports_command_line_gives_the_same_options(understood, theirs, ours, weights):
    assert understood(
        f"praxis export --policy.path=lab/run --backend.type={theirs} --weights_as_inputs{weights} "
        "--output_dir=out --task='Open it' --tolerance=0.5 --max_task_tokens=80 --quantize=fp8"
    ) == understood(
        f"praxis export lab/run --backend {ours} --output out --task 'Open it' --tolerance 0.5 "
        "--max-task-tokens 80 --quantize fp8"
    )


def test_options_that_differ_from_lerobot_export_are_warned_about(understood, capsys):
    (_, output, *_), _ = understood(
        "praxis export --policy.path=a --backend.type=executorch_cuda --task=b --tolerance=1 "
        "--weights_as_inputs=false"
    )
    assert output == Path("outputs/export/praxis_cuda").absolute()
    messages = capsys.readouterr().err
    assert "mean error" in messages
    assert "is ignored" in messages


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a --policy.path=b --output=c", "not allowed with"),
        ("--output=c", "CHECKPOINT --policy.path is required"),
        ("a --output=c --backend.type=executorch_coreml", "choose from cpu, cuda"),
        ("a --output=c --weights_as_inputs=maybe", "invalid choice"),
    ],
)
def test_mistakes(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["export", *words.split(), "--task=t"])
    assert message in capsys.readouterr().err


def test_our_own_spelling_still_needs_an_output(capsys):
    assert main(["export", "a", "--task=t", "--backend=cpu"]) == 2
    assert "--output DIR" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_lerobot_export_bundle_is_refused_with_a_command_that_rebuilds_it(
    understood, tmp_path, encoding
):
    config = {"type": "praxis", "pretrained_path": "my runs/last"}
    folder = write_their_bundle(tmp_path / "their bundle", config, encoding)
    with pytest.raises(PraxisError, match="written by lerobot-export") as refusal:
        Policy.load(folder)
    arguments, _ = understood(str(refusal.value).partition("came from: ")[2])
    assert arguments == ("my runs/last", tmp_path / "their bundle-praxis", [TASK], "cuda")


@pytest.mark.parametrize("command", ["inspect {}", "export {} --output=o --task=t"])
def test_commands_recognise_such_a_bundle_from_a_minimal_export_json(tmp_path, capsys, command):
    folder = write_their_bundle(tmp_path / "b", task="\x1b[2J", backend=["new"])
    assert main(command.format(folder).split()) == 2
    expected = f"praxis export CHECKPOINT --output {folder}-praxis --task=TASK\n"
    assert capsys.readouterr().err.endswith(expected)


def test_another_policy_is_not_sent_to_praxis_export(tmp_path):
    with pytest.raises(PraxisError, match=r"'act'.*lerobot-rollout"):
        Policy.load(write_their_bundle(tmp_path / "b", {"type": "act"}))


@pytest.mark.parametrize("content", ["", "[]", '{"rows": 3}'])
def test_another_tools_export_json_is_not_mistaken_for_such_a_bundle(tmp_path, content):
    (tmp_path / "export.json").write_text(content)
    with pytest.raises(PraxisError, match="is not a bundle"):
        Policy.load(tmp_path)
