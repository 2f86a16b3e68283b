import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.manifests import TASKS, encoded_task, stage_bundle, write_bundle

from praxis_ros.bundle import writer as writer_module
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.bundle.writer import BundleWriter, add_tasks
from praxis_ros.errors import PraxisError

KILLED_EXPORT = """
import os, pathlib, signal, sys
from support.manifests import stage_bundle
from praxis_ros.bundle.writer import BundleWriter

def die_at(moment):
    if moment == sys.argv[2]:
        if os.fork() == 0:  # a worker that outlives the export, until the test closes its input
            print(flush=True)
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.rename = lambda *_: die_at("renaming")
with BundleWriter(sys.argv[1]) as writer:
    manifest = stage_bundle(writer)
    writer.path("leftover").touch()
    die_at("writing")
    with writer.preview(manifest):
        die_at("checking")
    writer.commit(manifest)
"""


@pytest.fixture
def output(tmp_path):
    return tmp_path / "bundle"


def names(folder):
    return [path.name for path in folder.iterdir()]


def listing(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_bundle_holds_exactly_its_files(tmp_path):
    bundle = write_bundle(tmp_path / "new" / "bundle")
    assert Bundle.open(bundle.path, verify_all=True) == bundle
    assert listing(bundle.path) == {*bundle.manifest.files, "manifest.json"}
    assert names(tmp_path / "new") == ["bundle"]


@pytest.mark.parametrize(
    "create", [os.mkdir, lambda path: path.touch(), lambda path: path.symlink_to("nowhere")]
)
def test_an_existing_output_is_refused_at_once_and_at_the_end(output, create):
    with BundleWriter(output) as writer:
        manifest = stage_bundle(writer)
        create(output)
        inode = output.lstat().st_ino
        with pytest.raises(PraxisError, match="already exists"):
            writer.commit(manifest)
    with pytest.raises(PraxisError, match="already exists"):
        BundleWriter(output)
    assert (output.lstat().st_ino, names(output.parent)) == (inode, ["bundle"])


def test_an_output_that_cannot_be_written_is_explained(output):
    output.touch()
    with pytest.raises(PraxisError, match="cannot write to"):
        write_bundle(output / "inside")


def test_an_error_leaves_nothing(output):
    with pytest.raises(KeyboardInterrupt), BundleWriter(output) as writer:
        stage_bundle(writer)
        raise KeyboardInterrupt
    with pytest.raises(PraxisError, match="no task"):
        write_bundle(output, tasks=())
    assert names(output.parent) == []


def test_a_second_export_leaves_the_first_alone(output):
    with BundleWriter(output) as writer:
        manifest = stage_bundle(writer)
        with pytest.raises(PraxisError, match="another export is writing"):
            write_bundle(output)
        assert writer.commit(manifest) == Bundle.open(output)


def test_another_process_loads_the_staged_bundle_during_the_preview_only(output):
    with BundleWriter(output) as writer:
        with writer.preview(stage_bundle(writer)) as folder:
            subprocess.run([sys.executable, "-m", "praxis_ros", "inspect", folder], check=True)
        with pytest.raises(PraxisError, match="not a bundle"):
            Bundle.open(folder)


def test_files_are_hashed_once_unless_they_change(output, monkeypatch):
    hashed, hash_files = [], writer_module.hash_files

    def counting(paths):
        hashed.extend(path.name for path in paths)
        return hash_files(paths)

    monkeypatch.setattr(writer_module, "hash_files", counting)
    with BundleWriter(output) as writer:
        manifest = stage_bundle(writer)
        with writer.preview(manifest):
            writer.path("text_projection.safetensors").write_bytes(b"changed")
        writer.commit(manifest)
    assert hashed == ["add.pte", "text_projection.safetensors"]
    Bundle.open(output, verify_all=True)


@pytest.mark.parametrize("moment", ["writing", "checking", "renaming"])
def test_a_killed_export_leaves_nothing_that_loads(output, moment):
    with subprocess.Popen(
        [sys.executable, "-c", KILLED_EXPORT, output, moment],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as export:
        export.stdout.readline()
        assert export.wait() == -signal.SIGKILL
        (leftover,) = output.parent.iterdir()
        with pytest.raises(PraxisError, match="interrupted export"):
            Bundle.open(leftover)
        assert "leftover" not in write_bundle(output).manifest.files
        assert names(output.parent) == ["bundle"]


def test_added_tasks_load_and_known_ones_stay(output):
    before = write_bundle(output)
    after = add_tasks(output, [encoded_task("wave"), encoded_task(TASKS[0], tokens=5)])
    assert Bundle.open(output, verify_all=True) == after
    assert after.digest != before.digest
    assert after.manifest.tasks == (*before.manifest.tasks, after.task("wave"))
    assert (read_tensors(output / after.task("wave").file)["text"] == len("wave")).all()


def test_tasks_are_added_all_or_none(output):
    before, files = write_bundle(output), listing(output)
    with pytest.raises(PraxisError, match="'a long one' has 9 tokens"):
        add_tasks(output, [encoded_task("wave"), encoded_task("a long one", tokens=9)])
    assert (Bundle.open(output), listing(output)) == (before, files)


def test_tasks_added_at_the_same_time_are_all_kept(output):
    write_bundle(output)
    texts = [f"task {number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: add_tasks(output, [encoded_task(text)]), texts))
    assert {task.text for task in Bundle.open(output).manifest.tasks} == {*TASKS, *texts}
