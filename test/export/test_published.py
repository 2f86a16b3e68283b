"""Checkpoints as Runway publishes them: its own format, with checksums, gated on the Hub."""

import shutil
import sys

import numpy as np
import pytest
import torch
from huggingface_hub.utils import enable_progress_bars
from lerobot.policies.praxis.praxis_core.checkpoint import save_checkpoint, verify_checksums
from lerobot.policies.praxis.praxis_core.model import PraxisModel
from support.adapters import ADAPTED, write_adapter
from support.mock_hub import MockHub

from export_tools import export
from export_tools.backends.eager import eager_player
from export_tools.backends.protocol import GpuBackend
from export_tools.checkpoint import Checkpoint
from export_tools.synthetic.writer import synthesize
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import play

EXPERTS = "backbone.encoder.core.blocks.1.ffn.routed.down_weight"
REPOSITORY = "runwayml/praxis-1-droid"
FROZEN = {"Wan-AI/Wan2.2-TI2V-5B/Wan2.2_VAE.pth", "Qwen/Qwen3.5-2B/config.json"}


def as_runways(source, folder):
    """Written by LeRobot's own writer of that format."""
    twin = Checkpoint.open(source)
    tensors = {name: twin.tensor(name) for name in twin.names if not name.startswith("vae.")}
    save_checkpoint(folder, tensors, twin.model_config, max_shard_bytes=1 << 20)
    return folder


def frozen(source):
    return {"vae": str(source / "vae.pth"), "text_encoder": str(source / "text_encoder")}


@pytest.fixture
def runways(tiny_checkpoint, tmp_path):
    return as_runways(tiny_checkpoint, tmp_path / "praxis-1-droid")


@pytest.mark.parametrize(
    ("rig", "sampler", "views", "tile"),
    [
        ("droid", (2, 12.5, 1, 4), ("exterior", "wrist"), (64, 128)),
        ("yam", (2, 1, 1, 1), ("top_left", "wrist_left", "wrist_right"), (256, 416)),
        ("so101", (4, 12.5, 1, 4), ("exterior", "wrist"), (288, 416)),
    ],
)
def test_each_rig_reads_as_in_lerobots_loader(rig, sampler, views, tile, tmp_path):
    source = synthesize(tmp_path / "twin", rig)
    folder = as_runways(source, tmp_path / "runways")
    ours, theirs = (
        Checkpoint.open(folder, **frozen(source)),
        PraxisModel.from_pretrained(folder, "cpu"),
    )
    assert {name for name in ours.names if not name.startswith("vae.")} == {*theirs.state_dict()}
    for name, tensor in theirs.state_dict().items():
        assert ours.tensor(name).dtype == tensor.dtype and torch.equal(ours.tensor(name), tensor)
    settings, flow = ours.settings, ours.settings.sampler
    assert (flow.steps, flow.time_shift, flow.action_guidance, flow.video_guidance) == sampler
    assert (settings.views, (settings.tile_height, settings.tile_width)) == (views, tile)
    assert settings == Checkpoint.open(source).settings
    assert (
        LeRobotPolicy(ours, "Wave").policy.config.image_keys
        == Checkpoint.open(source).config.image_keys
    )


def test_with_local_frozen_models_it_gives_the_lerobot_formats_actions(runways, tiny_checkpoint):
    shutil.copy(tiny_checkpoint / "vae.pth", runways)
    shutil.copytree(tiny_checkpoint / "text_encoder", runways / "text_encoder")
    ours, twin = Checkpoint.open(runways), Checkpoint.open(tiny_checkpoint)
    actions = [
        play(LeRobotPolicy(each, "Wave"), open_episode(twin.settings), 1) for each in (ours, twin)
    ]
    np.testing.assert_array_equal(*actions)


@pytest.mark.slow
def test_an_so101_can_read_one_camera_and_more_history(tmp_path):
    source = synthesize(tmp_path / "twin", "so101", camera=(32, 416))
    checkpoint = Checkpoint.as_exported(source, ["--views=1", "--history-chunks=2"])
    assert (checkpoint.settings.views, checkpoint.settings.max_context_chunks) == (("exterior",), 2)
    players = (eager_player(checkpoint, "Wave"), LeRobotPolicy(checkpoint, "Wave"))
    ours, theirs = (play(each, open_episode(checkpoint.settings), 3)[2] for each in players)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"views": 1}, "this policy reads 2"), ({"history_chunks": 4}, "can read 0 to 3")],
)
def test_inputs_that_the_policy_cannot_read_are_refused(tiny_checkpoint, options, cause):
    with pytest.raises(PraxisError, match=cause):
        Checkpoint.open(tiny_checkpoint, **options)


def test_the_sampler_can_be_set_without_touching_the_checkpoint(tiny_checkpoint):
    own = Checkpoint.open(tiny_checkpoint)
    changed = own.with_sampler(3, 0)
    assert (changed.settings.sampler.steps, changed.settings.sampler.video_guidance) == (3, 0)
    assert LeRobotPolicy(changed, "Wave").policy.sampler_settings.num_steps == 3
    assert own.with_sampler(None, None).settings == own.settings != changed.settings
    assert own.config.num_steps == 2


def test_a_bundles_options_open_the_checkpoint_as_its_export_did(runways, tiny_checkpoint):
    models = frozen(tiny_checkpoint)
    options = [f"--{name.replace('_', '-')}={place}" for name, place in models.items()]
    options += ["--target=thor", "--steps=3", "--video-guidance=0.0", "--no-check"]
    exported = Checkpoint.open(runways, **models).with_sampler(3, 0)
    again = Checkpoint.as_exported(runways, options)
    assert (again.settings, again.origin) == (exported.settings, exported.origin)


class TestChecksums:
    def test_no_tensor_comes_from_a_shard_with_a_flipped_bit(self, runways, tiny_checkpoint):
        shard = Checkpoint.open(runways, **frozen(tiny_checkpoint))._weights._places[EXPERTS][0]
        content = bytearray(shard.read_bytes())
        content[-1] ^= 1
        shard.write_bytes(content)
        with pytest.raises(RuntimeError, match=shard.name):
            verify_checksums(runways)
        checkpoint = Checkpoint.open(runways, **frozen(tiny_checkpoint))
        for read in (lambda: checkpoint.tensor(EXPERTS), lambda: checkpoint.expert(EXPERTS, 0)):
            with pytest.raises(PraxisError, match=f"{shard.name} is damaged.*SHA256SUMS"):
                read()

    @pytest.mark.parametrize(
        ("edit", "cause"),
        [
            (lambda text: text.partition("\n")[2], "does not list model-00001"),
            (lambda text: "", "does not list"),
            (lambda text: "<html>", "no checksum"),
            (lambda text: "\ufeff" + text.replace("  ", " *").replace("\n", "\r\n\r\n"), None),
            (lambda text: text.replace("  ", "  ./"), None),
        ],
    )
    def test_variants_of_the_checksum_file_are_read(self, runways, tiny_checkpoint, edit, cause):
        (runways / "SHA256SUMS").write_text(edit((runways / "SHA256SUMS").read_text()), "utf-8")
        if cause is None:
            assert Checkpoint.open(runways, **frozen(tiny_checkpoint)).tensor(EXPERTS).any()
            return
        with pytest.raises(PraxisError, match=cause):
            Checkpoint.open(runways, **frozen(tiny_checkpoint))

    def test_an_edited_config_is_pointed_out(self, runways, tiny_checkpoint, capsys):
        with (runways / "SHA256SUMS").open("a") as file:
            file.write(f"{'0' * 64}  config.json\n")
        Checkpoint.open(runways, **frozen(tiny_checkpoint))
        assert "config.json of praxis-1-droid differs" in capsys.readouterr().err


class TestTheHub:
    @pytest.fixture
    def hub(self, runways, tiny_checkpoint, tmp_path, monkeypatch):
        hub = MockHub().install(monkeypatch, tmp_path / "downloads")
        (tmp_path / "wan").mkdir()
        for name in ("Wan2.2_VAE.pth", "the rest of the video model.pth"):
            shutil.copy(tiny_checkpoint / "vae.pth", tmp_path / "wan" / name)
        hub.folders = {
            REPOSITORY: runways,
            "Wan-AI/Wan2.2-TI2V-5B": tmp_path / "wan",
            "Qwen/Qwen3.5-2B": tiny_checkpoint / "text_encoder",
        }
        return hub

    def test_what_is_missing_is_counted_then_downloaded_once(self, hub, tmp_path, tiny_checkpoint):
        counted = []
        for hub.online in (True, True, False):
            checkpoint = Checkpoint.open(f"{REPOSITORY}@v2", before_download=counted.append)
        assert set(hub.downloads) > FROZEN and len(set(hub.downloads)) == len(hub.downloads)
        assert not [name for name in hub.downloads if "the rest" in name]
        owners = [name.split("/", 2) for name in hub.downloads[1:]]
        fetched = sum((hub.folders[f"{a}/{b}"] / file).stat().st_size for a, b, file in owners)
        assert [summary.download_bytes for summary in counted] == [fetched, 0, 0]
        origin = checkpoint.origin
        assert (origin.checkpoint, origin.text_encoder) == (f"{REPOSITORY}@v2", "Qwen/Qwen3.5-2B")
        assert torch.equal(
            checkpoint.tensor(EXPERTS), Checkpoint.open(tiny_checkpoint).tensor(EXPERTS)
        )

    def test_a_download_puts_no_progress_bar_in_a_log(self, hub, capsys):
        enable_progress_bars()  # loading a text encoder turns them off
        Checkpoint.open(REPOSITORY)
        assert hub.downloads and "\r" not in capsys.readouterr().err

    def test_a_repository_may_hold_its_own_frozen_models(self, hub, tiny_checkpoint, tmp_path):
        source = synthesize(tmp_path / "gone")
        hub.folders["lab/policy"] = source.rename(tmp_path / "uploaded")
        assert Checkpoint.open("lab/policy").encode_text(["Wave"])[0].shape == (4, 64)

    @pytest.mark.parametrize("gated", [REPOSITORY, "Qwen/Qwen3.5-2B"])
    def test_a_gated_repository_is_refused_with_the_link_to_its_terms(self, hub, gated):
        hub.gated = {gated}
        with pytest.raises(PraxisError, match=f"terms at https://huggingface.co/{gated}, log in"):
            Checkpoint.open(REPOSITORY)
        assert not [name for name in hub.downloads if not name.endswith("config.json")]

    @pytest.mark.parametrize("refused", [REPOSITORY, "Qwen/Qwen3.5-2B"])
    def test_a_token_without_permission_is_not_blamed_on_the_network(self, hub, refused):
        hub.beyond_token = {refused}
        with pytest.raises(PraxisError, match=f"token read .*{refused} .Please enable") as raised:
            Checkpoint.open(REPOSITORY)
        assert "network" not in str(raised.value)

    def test_an_adapter_may_lie_beside_its_base(self, hub, tiny_checkpoint, tmp_path):
        hub.folders["lab/tuned"] = tuned = shutil.copytree(tiny_checkpoint, tmp_path / "tuned")
        expected = Checkpoint.open(tuned).tensor(ADAPTED) + 2 * write_adapter(tuned, ".")
        torch.testing.assert_close(Checkpoint.open("lab/tuned").tensor(ADAPTED), expected)

    def test_an_adapters_base_is_counted_and_downloaded(self, hub, tiny_checkpoint, tmp_path):
        hub.folders["lab/tuned"] = tuned = tmp_path / "tuned"
        shutil.copytree(tiny_checkpoint, tuned, ignore=shutil.ignore_patterns("model.safetensors"))
        write_adapter(tuned, tiny_checkpoint, base_model_name_or_path=REPOSITORY, revision="v2")
        counted = []
        merged = Checkpoint.open("lab/tuned", before_download=counted.append).tensor(ADAPTED)
        assert not torch.equal(merged, Checkpoint.open(tiny_checkpoint).tensor(ADAPTED).float())
        files = (hub.folders[name] for name in ("lab/tuned", REPOSITORY))
        weights = [file for folder in files for file in folder.glob("*.safetensors")]
        assert counted[0].download_bytes > sum(file.stat().st_size for file in weights)

    @pytest.mark.parametrize(
        ("reference", "options", "cause"),
        [
            ("lab/typo", {}, "lab/typo is not on this machine.*404"),
            (REPOSITORY, {"text_encoder": "lab/typo"}, "encoder lab/typo is not on this machine"),
            (REPOSITORY, {"vae": "Wan-AI/Wan2.2-TI2V-5B:typo.pth"}, "has no typo.pth"),
            (REPOSITORY, {"vae": "/no/such/file"}, "VAE /no/such/file does not exist"),
        ],
    )
    def test_a_wrong_name_is_refused_before_any_weights(self, hub, reference, options, cause):
        with pytest.raises(PraxisError, match=cause):
            Checkpoint.open(reference, **options)
        assert set(hub.downloads) <= {f"{REPOSITORY}/config.json"}

    def test_another_policys_weights_are_not_downloaded(self, hub, runways):
        (runways / "config.json").write_text('{"type": "act"}')
        with pytest.raises(PraxisError, match='policy "act"'):
            Checkpoint.open(REPOSITORY)
        assert hub.downloads == [f"{REPOSITORY}/config.json"]

    def test_the_disk_must_hold_both_download_and_bundle(self, hub, tmp_path, monkeypatch, capsys):
        def summary_only(summary):
            raise LookupError(summary)

        with pytest.raises(LookupError) as found:
            Checkpoint.open(REPOSITORY, before_download=summary_only)
        usage = shutil.disk_usage(tmp_path)._replace(free=found.value.args[0].download_bytes + 1)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(PraxisError, match=r"bundle takes .* and the download takes .*HF_HOME"):
            export.export_bundle(REPOSITORY, tmp_path / "bundle", ["Wave"], target="thor")
        assert hub.downloads == [f"{REPOSITORY}/config.json"]

    def test_a_missing_assembler_is_found_first(self, hub, tmp_path, monkeypatch):
        monkeypatch.setattr(GpuBackend, "_assembler_output", lambda *_: "sm_90, sm_100")
        with pytest.raises(PraxisError, match="no assembler for Jetson Thor"):
            export.export_bundle(REPOSITORY, tmp_path / "bundle", ["Wave"], target="thor")
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
        with pytest.raises(PraxisError, match="need NVRTC"):
            export.export_bundle(REPOSITORY, tmp_path / "bundle", ["Wave"], target="h100")
        assert not hub.downloads

    @pytest.mark.parametrize(("suffix", "suggested"), [("", True), ("-nvfp4", False)])
    def test_the_checkpoint_trained_for_nvfp4_is_suggested(
        self, hub, tmp_path, monkeypatch, capsys, suffix, suggested
    ):
        hub.folders[REPOSITORY + suffix] = hub.folders[REPOSITORY]
        monkeypatch.setattr(Checkpoint, "__init__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            export.export_bundle(
                REPOSITORY + suffix, tmp_path / "b", ["a"], "cpu", quantize="nvfp4"
            )
        assert ("trained runwayml/praxis-1-droid-nvfp4" in capsys.readouterr().err) == suggested
