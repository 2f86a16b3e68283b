"""A tiny text encoder in the layout of Qwen3.5-2B, and the tiny bundle with it as free text."""

import functools
import shutil

from support import built

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.bundle.writer import BundleWriter

SOURCES = (
    "export_tools/free_text",
    "export_tools/model/text.py",
    "praxis_ros/bundle/manifest.py",
    "test/support/free_text.py",
)
SENTENCES = (
    "Put the red cube in the box",
    "Öffne die Tür, s'il vous plaît",
    "把杯子放在桌子上",
    "Подними чашку 🍵 ضع الكوب",
    "a",
    "la " * 21,
)
SPECIAL = ("<|endoftext|>", "<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>")
SPARE_TOKENS = 9000  # before the merges, so that a sentence spans several files of the embedding


@functools.cache
def bundle():
    """Its folder holds the encoder too, under the name `origin.text_encoder`."""
    source = Bundle.open(built.bundle("droid"))
    return (
        built._cached(f"free-text-{source.digest[:8]}", SOURCES, lambda f: _build(f, source))
        / "bundle"
    )


def _build(folder, source):
    from msgspec import UNSET
    from msgspec.structs import replace

    from export_tools.checkpoint import text
    from export_tools.free_text.writer import add_free_text
    from export_tools.pipeline.tasks import project_task

    manifest = source.manifest
    projection = source.path / manifest.text_projection_file
    try:
        _write_encoder(folder / "encoder", read_tensors(projection)["0.weight"].shape[1])
        encoder = text.load_text_encoder(folder / "encoder", 32)
        with BundleWriter(folder / "bundle") as writer:
            for name in (name for name in manifest.files if not name.startswith("tasks/")):
                shutil.copyfile(source.path / name, writer.path(name))
            tasks = [
                project_task(projection, task, text.encode(encoder, task), manifest.max_task_tokens)
                for task in built.TASKS
            ]
            manifest = replace(
                manifest,
                origin=replace(manifest.origin, text_encoder=str(folder / "encoder")),
                tasks=tuple(map(writer.write_task, tasks)),
                self_test=None,
                stage_checks=UNSET,
                reference=UNSET,
            )
            writer.commit(add_free_text(writer, manifest, encoder))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_encoder(folder, width):
    """Vision tower, processor, bfloat16, and three linear layers to each of full attention."""
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("l", "a"), ("Ã", "¼")]
    spare = [f"<{number}>" for number in range(SPARE_TOKENS)]
    tokens = [*sorted(ByteLevel.alphabet()), *spare, *map("".join, merges), *SPECIAL]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges),
    ).save_pretrained(folder)

    text = {
        "vocab_size": len(tokens),
        "hidden_size": width,
        "intermediate_size": 48,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": width}
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    with torch.no_grad():  # so that every weight matters, and heads forget at different rates
        for name, weight in model.model.language_model.named_parameters():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-5, 2, len(weight)))
            elif weight.ndim == 1:
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(0, 1 if "embed" in name else weight[0].numel() ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
