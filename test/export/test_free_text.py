"""The exported text encoder, against transformers."""

import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from msgspec.structs import replace
from support import built, free_text
from support.free_text import SENTENCES
from support.served import PATIENCE, Server

from praxis_ros import Policy, cli
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.checks.free_text import check_text_encoder
from praxis_ros.control import Request
from praxis_ros.errors import PraxisError
from praxis_ros.inference.opening import open_endpoint
from praxis_ros.policy.tasks import Encoding, Tasks
from praxis_ros.rigs import get_rig
from praxis_ros.runtime.text_encoder import TextEncoder

pytestmark = pytest.mark.slow  # three programs are compiled, once

FRAMES = dict.fromkeys(("exterior", "wrist"), np.zeros((64, 128, 3), np.uint8))
STATE = get_rig("droid").example_state()


@pytest.fixture(scope="module")
def bundle():
    return Bundle.open(free_text.bundle())


@pytest.fixture(scope="module")
def oracle(bundle):
    """LeRobot's encoder, which is transformers', in float32."""
    from export_tools.checkpoint.text import load_text_encoder

    encoder = load_text_encoder(bundle.path.parent / "encoder", 32)
    assert type(encoder.model).__name__ == "Qwen3_5Model"
    encoder.model.float()
    return encoder


@pytest.mark.parametrize("sentence", [*SENTENCES, unicodedata.normalize("NFD", SENTENCES[1])])
def test_the_encoder_matches_transformers(bundle, oracle, sentence):
    from export_tools.checkpoint.text import encode
    from export_tools.pipeline.tasks import project_task

    manifest, states = bundle.manifest, encode(oracle, sentence.strip())
    projection = bundle.path / manifest.text_projection_file
    wanted = project_task(projection, sentence, states, manifest.max_task_tokens).tensors
    _, found = Tasks(bundle).read(sentence)
    np.testing.assert_array_equal(found["padding"], wanted["padding"])
    np.testing.assert_allclose(found["text"], wanted["text"], rtol=0, atol=1e-4)


def test_only_the_layers_that_the_policy_reads_are_kept(bundle):
    programs = [step.program_file.split("/")[1][:4] for step in bundle.manifest.free_text.steps]
    assert programs == ["line", "line", "line", "full", "line", "line", "proj"]


def test_the_check_refuses_an_encoder_that_lacks_a_layer(bundle):
    whole = bundle.manifest.free_text
    assert check_text_encoder(bundle) < 1e-4 < whole.rounding_error
    manifest = replace(bundle.manifest, free_text=replace(whole, steps=whole.steps[1:]))
    with pytest.raises(PraxisError, match="does not reproduce"):
        check_text_encoder(Bundle(bundle.path, manifest, ""))


def test_a_sentence_is_encoded_once(bundle):
    tasks = Tasks(bundle)
    first = tasks.prepare(SENTENCES[1]).result()
    again = tasks.prepare(f"\ufeff{unicodedata.normalize('NFD', SENTENCES[1])}\r\n")
    assert again.done() and again.result() is first
    assert tasks.prepare(built.TASKS[1]).result() is None


@pytest.mark.parametrize(
    ("sentence", "message"),
    [
        ("x" * 65, "has 65 tokens, and this bundle takes 64"),
        ("x" * 10**7, "over 4096 characters, and this bundle takes 64"),
        ("\udcff", "not UTF-8"),
    ],
    ids=["tokens", "characters", "bytes"],
)
def test_an_invalid_sentence_is_refused_before_encoding(bundle, sentence, message):
    with pytest.raises(PraxisError, match=message):
        Tasks(bundle).prepare(sentence)


def test_an_encoding_of_another_size_and_a_damaged_layer_are_refused(bundle, tmp_path):
    with pytest.raises(PraxisError, match="for another bundle"):
        Tasks(bundle).read(Encoding("wipe", b"123"))
    copy = Bundle.open(shutil.copytree(bundle.path, tmp_path / "bundle"))
    with (copy.path / "text/layer.4.safetensors").open("r+b") as file:
        file.seek(-300, 2)
        file.write(b"1234")
    with pytest.raises(PraxisError, match=r"layer\.4\.safetensors was edited or damaged"):
        Tasks(copy).read("wipe")


def test_any_sentence_moves_the_policy_without_torch_here_and_on_a_server(bundle):
    script = (
        "import sys, numpy; from praxis_ros.runtime.no_torch import block_torch; block_torch()\n"
        "from praxis_ros import Policy; policy = Policy.load(*sys.argv[1:])\n"
        "policy.observe(numpy.zeros((2, 64, 128, 3), 'u1'), policy.rig.example_state())\n"
        "sys.stdout.buffer.write(policy.predict())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, bundle.path, SENTENCES[2]])
    wanted = np.frombuffer(output, np.float32).reshape(21, 7)
    with Server(bundle.path, real=True) as server:
        remote = open_endpoint(server=server.url)
        remote.load(lambda: False)

        def chunk(task):
            remote.begin(task, None)
            remote.observe(FRAMES, STATE, None)
            remote.request(Request(1, 0, 0))
            return remote.poll(0).rows

        np.testing.assert_array_equal(chunk(SENTENCES[2]), wanted)
        assert not np.array_equal(chunk(SENTENCES[3]), wanted)
        recorded = Encoding("recorded", remote.prepare(SENTENCES[2]).result(PATIENCE).rows)
        np.testing.assert_array_equal(chunk(recorded), wanted)
        with pytest.raises(PraxisError, match="takes 64 tokens"):
            remote.prepare("x" * 65).result(PATIENCE)
        remote.close()


def test_the_export_command(tiny_checkpoint, tmp_path):
    words = ["export", tiny_checkpoint, "--output", tmp_path / "out", "--backend", "cpu"]
    assert cli.main([*map(str, words), "--task", "wipe", "--free-text", "--no-check"]) == 0
    bundle = Bundle.open(tmp_path / "out")
    assert "--free-text" in bundle.export_command()
    encoder, stored = TextEncoder(bundle), read_tensors(bundle.path / bundle.task().file)["text"]
    rows = np.frombuffer(encoder.encode(encoder.tokenize("wipe")), np.float32)
    np.testing.assert_allclose(rows, stored[0, -4:].ravel(), rtol=0, atol=1e-4)
    assert cli.main(["verify", str(bundle.path)]) == 0
    assert Policy.load(bundle, " Öffne ").task == "Öffne"
