"""The commands of docs/fine-tuning.md, on a tiny checkpoint."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.built import ROOT
from support.day import Day
from support.replay import praxis, summary_of

from export_tools.checkpoint import Checkpoint

PAGE = (ROOT / "docs/fine-tuning.md").read_text()
LINES = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "").splitlines()
BEFORE, INSTALL, DATASET, LORA, WHOLE, EXPORT, AFTER, COMPARE = LINES
TASK = "Pick up the red cube"
# LeRobot's own script, with two changes to the frozen VAE. It has the tiny checkpoint's width, and
# convolves in float32, since float16 takes minutes on a CPU.
TRAINER = """#!{python}
import functools, torch
from lerobot.policies.praxis.praxis_core import vae
from lerobot.scripts.lerobot_train import main

def in_float32(convolve, x, weight, bias=None, *shape, **more):
    with torch.autocast("cpu", enabled=False):
        bias = None if bias is None else bias.float()
        return convolve(x.float(), weight.float(), bias, *shape, **more).half()

torch.nn.functional.conv2d = functools.partial(in_float32, torch.conv2d)
torch.nn.functional.conv3d = functools.partial(in_float32, torch.conv3d)
vae.Encoder = functools.partial(vae.Encoder, {width})
vae.Decoder = functools.partial(vae.Decoder, {width})
main()
"""
ADAPTED = "action_expert.blocks.0.to_q.weight"


def words_of(line, *replacements):
    """Each replacement is a pattern that the line must have, and what stands for it here."""
    for pattern, text in replacements:
        line, count = re.subn(pattern, text, line)
        assert count, pattern
    return shlex.split(line)


def run_praxis(line, *replacements):
    program, *words = words_of(line, *replacements)
    assert program == "praxis" and praxis(*words) == 0


def train(line, checkpoint, *replacements):
    words = words_of(
        line,
        ("runwayml/praxis-1-droid-lerobot", str(checkpoint)),
        ("device=cuda", "device=cpu --num_workers=0"),
        (r"(--steps|decay_steps)=\d+", r"\1=2"),
        (r"(accumulation.steps|warmup_steps)=\d+", r"\1=1"),
        *replacements,
    )
    width, script = Checkpoint.open(checkpoint).vae_width, Path("lerobot-train")
    script.write_text(TRAINER.format(python=sys.executable, width=width))
    script.chmod(0o755)
    path = os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]])
    local = {"PATH": path, "HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").resolve())}
    subprocess.run(words, env=os.environ | local, check=True, timeout=900)


def test_the_extra_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert re.fullmatch(r'pip install "\.\[(.+)\]"', INSTALL)[1] in extras


@pytest.mark.slow
def test_the_page_leads_from_a_recording_to_a_comparison(
    tmp_path, monkeypatch, tiny_checkpoint, tiny_bundle
):
    def evaluate(line, bundle):
        run_praxis(line, ("--episodes 50", f"--episodes 1 --seconds 0.3 --sim --bundle {bundle}"))

    def weights(bundle):
        return {file.name: file.read_bytes() for file in Path(bundle, "weights").iterdir()}

    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_bundle, "old_bundle")
    assert praxis("add-task", "old_bundle", "--task", TASK) == 0
    evaluate(BEFORE.replace("--record", ""), "old_bundle")  # only a node records
    Day(tmp_path / "before/recordings/run.mcap").episode(115, TASK, mark="success").close()
    run_praxis(DATASET)

    train(WHOLE, tiny_checkpoint, (r"(per-node|dp_shard)=8", r"\1=1"))
    whole = Path("tuned").rename("whole") / "checkpoints/last/pretrained_model"
    # The LoRA goes on top, so that one export reads what both runs wrote.
    train(LORA, whole.resolve())
    stages = tiny_checkpoint, whole, Path("tuned/checkpoints/last/pretrained_model")
    layers = [Checkpoint.open(stage).tensor(ADAPTED).float() for stage in stages]
    assert not any(first.equal(second) for first, second in itertools.pairwise(layers))
    run_praxis(EXPORT, ("--target thor --quantize fp8", "--backend cpu"))
    old, new = weights("old_bundle"), weights("new_bundle")
    assert old.keys() == new.keys() and old != new

    evaluate(AFTER, "new_bundle")
    run_praxis(COMPARE)
    assert summary_of(Path("change"))["verdict"] == "alike"
