import json
import os
import pickle
import shutil

import numpy as np
import pytest
from msgspec.structs import replace
from support.manifests import TASKS, write_bundle

from praxis_ros.bundle import folder
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Call, Gpu
from praxis_ros.bundle.manifest_file import write_manifest
from praxis_ros.cli import main
from praxis_ros.errors import PraxisError

WEIGHTS = "weights/all.safetensors"


@pytest.fixture
def bundle(tmp_path):
    return write_bundle(tmp_path / "bundle")


@pytest.fixture
def refusal(capsys):
    """The one line that `praxis inspect` and opening both give for a path."""

    def run(path):
        assert main(["inspect", str(path)]) == 2
        printed, message = capsys.readouterr()
        with pytest.raises(PraxisError) as error:
            Bundle.open(path)
        assert (printed, message) == ("", f"praxis inspect: {error.value}\n")
        assert message.count("\n") == 1
        return message

    return run


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_a_copy_opens_with_the_same_digest(bundle, tmp_path):
    copy = shutil.copytree(bundle.path, tmp_path / "a copy é")
    (copy / ".DS_Store").touch()
    (tmp_path / "current").symlink_to(copy)
    assert Bundle.open(tmp_path / "current") == Bundle(copy, bundle.manifest, bundle.digest)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is missing"),
        (lambda path: (path.unlink(), path.symlink_to(path)), "is missing"),
        (lambda path: os.truncate(path, 0), "truncated|cut short"),
        (lambda path: os.truncate(path, 100), "truncated|cut short"),
        (lambda path: os.truncate(path, 1 << 20), "too long|damaged"),
        (flip_last_bit, "damaged"),
    ],
)
def test_damage_to_any_file_is_named(bundle, tmp_path, refusal, damage, message):
    for number, name in enumerate([*bundle.manifest.files, "manifest.json"]):
        copy = shutil.copytree(bundle.path, tmp_path / str(number))
        damage(copy / name)
        found = refusal(copy)
        assert name in found
        assert any(words in found for words in message.split("|"))


def test_no_changed_byte_of_the_manifest_changes_what_loads(bundle):
    path = bundle.path / "manifest.json"
    clean, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for position in random.integers(len(clean), size=300):
        path.write_bytes(clean[:position] + random.bytes(1) + clean[position + 1 :])
        try:
            assert Bundle.open(bundle.path) == bundle
        except PraxisError:
            refused += 1
    assert refused > 270


def test_an_edited_manifest_is_refused(bundle, refusal):
    path = bundle.path / "manifest.json"
    path.write_text(path.read_text().replace('"rate_hz": 15.0', '"rate_hz": 30.0'))
    assert "manifest.json was edited" in refusal(bundle.path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_was_only_saved_again_is_the_same(bundle, encoding):
    path = bundle.path / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert Bundle.open(bundle.path) == bundle


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 5, "new": 1}', "newer than this praxis_ros reads (1 to 4). Update"),
        ('{"format_version": 0}', "older"),
        ('{"name": "a web app"}', "not the manifest of a bundle"),
        ("[]", "not the manifest of a bundle"),
    ],
)
def test_other_manifests_are_refused(bundle, refusal, text, message):
    (bundle.path / "manifest.json").write_text(text)
    assert message in refusal(bundle.path)


def test_other_paths_are_explained(bundle, tmp_path, refusal):
    assert "does not exist" in refusal(tmp_path / "nothing")
    assert "no bundle was given" in refusal("")
    assert "is a file, not a bundle" in refusal(bundle.path / "manifest.json")
    assert "manifest.json is missing" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    assert "looks like a checkpoint" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["../outside", "weights/../../outside", "{}/outside"])
def test_a_path_cannot_leave_the_bundle(bundle, tmp_path, refusal, name):
    shutil.copy(bundle.path / WEIGHTS, tmp_path / "outside")
    files = bundle.manifest.files
    files = {**files, name.format(tmp_path): files[WEIGHTS]}
    write_manifest(bundle.path, replace(bundle.manifest, files=files))
    assert "leaves the bundle" in refusal(bundle.path)


@pytest.mark.parametrize("name", [WEIGHTS, "programs", "manifest.json"])
def test_a_link_cannot_leave_the_bundle(bundle, tmp_path, refusal, name):
    (bundle.path / name).symlink_to((bundle.path / name).rename(tmp_path / "outside"))
    assert "link that leaves the bundle" in refusal(bundle.path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_files": ("../outside",)}, "not among the bundle's files"),
        ({"schedules": {"s": (Call(program="mul", inputs=(), outputs=()),)}}, "program 'mul'"),
        ({"schedules": {"s": (Call(program="add", inputs=(), outputs=()),)}}, "wrong number"),
        ({"tasks": ()}, "no task"),
        ({"max_task_tokens": 2}, "3 tokens"),
        ({"backend": "cuda"}, "names no GPU"),
        ({"backend": "tpu"}, "backend"),
    ],
)
def test_an_inconsistent_manifest_is_refused(bundle, refusal, changes, message):
    write_manifest(bundle.path, replace(bundle.manifest, **changes))
    assert message in refusal(bundle.path)


def test_only_large_weights_wait_for_a_full_verification(bundle, monkeypatch):
    monkeypatch.setattr(folder, "QUICK_HASH_BYTES", 1000)
    flip_last_bit(bundle.path / WEIGHTS)
    assert Bundle.open(bundle.path) == bundle
    assert main(["inspect", str(bundle.path)]) == 2
    flip_last_bit(bundle.path / "text_projection.safetensors")
    with pytest.raises(PraxisError, match=r"text_projection\.safetensors was edited"):
        Bundle.open(bundle.path)


def test_programs_and_tasks_are_hashed_whatever_their_size(bundle, monkeypatch):
    monkeypatch.setattr(folder, "QUICK_HASH_BYTES", 0)
    for name in bundle.task().file, "programs/add.pte":
        flip_last_bit(bundle.path / name)
        with pytest.raises(PraxisError, match=f"{name} was edited"):
            Bundle.open(bundle.path)


def test_tasks_are_found_by_their_text(bundle):
    assert bundle.task().text == TASKS[0]
    assert bundle.task(f" {TASKS[1]}\n").text == TASKS[1]
    assert bundle.task("O\u0308ffne die Tu\u0308r").text == TASKS[1]
    with pytest.raises(PraxisError, match=f"no task 'wave'.*'{TASKS[0]}', '{TASKS[1]}'.*add-task"):
        bundle.task("wave")


def test_a_bundle_for_another_gpu_is_refused(bundle, tmp_path):
    bundle.require_gpu(110, "Thor")
    gpu = Gpu(name="NVIDIA H100", compute_capability=90)
    hopper = write_bundle(tmp_path / "hopper", backend="cuda", gpu=gpu)
    hopper.require_gpu(90, "NVIDIA H200")
    with pytest.raises(
        PraxisError, match=r"H100 \(compute capability 9.0\).*Thor \(11.0\).*export"
    ):
        hopper.require_gpu(110, "Thor")


def test_inspect_describes_a_bundle(bundle, capsys):
    assert main(["inspect", str(bundle.path)]) == 0
    text = capsys.readouterr().out
    for words in bundle.digest, "droid at 15 Hz", "real, from lab/run", "2e-06", *TASKS:
        assert words in text
    assert main(["inspect", str(bundle.path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["digest"], summary["tasks"]) == (bundle.digest, list(TASKS))
    assert summary["notices"] == []
    assert summary["bytes"] == sum((bundle.path / name).stat().st_size for name in summary["files"])


def test_synthetic_and_unchecked_bundles_say_so(bundle, tmp_path, capsys):
    origin = replace(bundle.manifest.origin, synthetic=True)
    doubtful = write_bundle(tmp_path / "doubtful", origin=origin, check=None)
    synthetic, unchecked = doubtful.notices()
    assert "synthetic" in synthetic
    assert "unchecked" in unchecked
    main(["inspect", str(doubtful.path)])
    assert capsys.readouterr().out.endswith(f"{synthetic}\n{unchecked}\n")


def test_a_pickled_bundle_names_unset_by_its_own_package(tmp_path):
    bundle = write_bundle(tmp_path / "pickled")
    pickled = pickle.dumps(bundle)
    assert pickle.loads(pickled) == bundle and b"msgspec:UNSET" in pickled
