"""The time and memory of a new sentence, at the shapes of Qwen3.5-2B with random weights.

    python benchmarks/text_encoder.py compile DIR --bundle ANY     # needs the export extra
    taskset -c 0-7 python benchmarks/text_encoder.py time DIR      # needs a robot's install only

`time` writes 3.5 GB of weights to a temporary folder. Its sentences draw their tokens from the
whole vocabulary, so nearly each is in another file of the embedding.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import msgspec
import numpy as np

from praxis_ros.bundle import manifest as format_
from praxis_ros.bundle.files import hash_files
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.weights import read_tensors, write_tensors
from praxis_ros.runtime.text_encoder import TextEncoder

QWEN = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
DEPTH, POLICY_WIDTH, TOKENS, SENTENCE_TOKENS = 22, 3072, 64, 16


def compile_programs(folder):
    import torch
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    from export_tools.free_text import qwen, writer

    config = Qwen3_5TextConfig(**QWEN)
    with torch.device("meta"):
        model = Qwen3_5TextModel(config)
    rotary, width = type(model.rotary_emb)(config), config.hidden_size
    sizes = [(POLICY_WIDTH, width), (POLICY_WIDTH,), (POLICY_WIDTH,) * 2, *[(POLICY_WIDTH,)] * 2]
    projection = {name: torch.empty(size) for name, size in zip(writer.LAYERS, sizes, strict=True)}
    programs = {"projection": (writer.project, projection, {})}
    for kind, layer in zip(config.layer_types, model.layers, strict=True):
        tables = qwen.tables(kind, rotary, TOKENS)
        programs[kind] = (partial(qwen.layer, config), layer.state_dict(), tables)
    folder.mkdir(parents=True)
    for name, (step, weights, tables) in programs.items():
        program = writer.compile_step(step, torch.zeros(TOKENS, width), weights | tables)
        (folder / f"{name}.pte").write_bytes(program)
        write_tensors(folder / f"{name}.tables", {k: v.numpy() for k, v in tables.items()})
    layout = {
        "steps": [*config.layer_types[:DEPTH], "projection"],
        "shapes": {n: {k: v.shape for k, v in p[1].items()} for n, p in programs.items()},
        "tables": {name: list(program[2]) for name, program in programs.items()},
        "embedding_rows": writer.EMBEDDING_ROWS,
    }
    (folder / "layout.json").write_text(json.dumps(layout))


def write_bundle(programs, folder):
    """Writes only the files of a bundle that the text encoder reads."""
    layout = json.loads((programs / "layout.json").read_text())
    values = (0.02 * np.random.default_rng(0).standard_normal(1 << 24)).astype(ml_dtypes.bfloat16)

    def draw(shape):
        return values[: np.prod(shape)].reshape(shape)

    rows, steps = layout["embedding_rows"], []
    parts = [f"embedding.{number}" for number in range(-(-QWEN["vocab_size"] // rows))]
    files = {part: {"embedding": draw((rows, QWEN["hidden_size"]))} for part in parts}
    files["task"] = {"text": draw((2, TOKENS, POLICY_WIDTH))}
    for number, name in enumerate(layout["steps"]):
        tables = read_tensors(programs / f"{name}.tables")
        weights = {key: draw(shape) for key, shape in layout["shapes"][name].items()}
        files[str(number)] = weights = weights | {
            key: tables[key] for key in layout["tables"][name]
        }
        (folder / name).write_bytes((programs / f"{name}.pte").read_bytes())
        steps.append(
            format_.TextStep(program_file=name, weight_file=str(number), weights=tuple(weights))
        )
    with ThreadPoolExecutor() as pool:
        written = pool.map(lambda name: write_tensors(folder / name, files[name]), files)
        digests = dict(zip(files, written, strict=True))
    digests |= {p.name: d for p, d in hash_files([folder / n for n in layout["shapes"]]).items()}
    return digests, format_.FreeText(
        tokenizer_file="",
        reference_file="",
        rounding_error=0.0,
        embedding_files=tuple(parts),
        embedding_rows=rows,
        steps=tuple(steps),
    )


def time_sentences(programs, template, count):
    with tempfile.TemporaryDirectory() as folder:
        files, free_text = write_bundle(programs, Path(folder))
        manifest = msgspec.structs.replace(
            template,
            max_task_tokens=TOKENS,
            tasks=(format_.Task(text="", tokens=1, file="task"),),
            files=files,
            free_text=free_text,
        )
        encoder = TextEncoder(Bundle(Path(folder), manifest, ""))
        used = SimpleNamespace(ru_utime=0, ru_stime=0)
        for seed in range(count):
            tokens = np.random.default_rng(seed).integers(QWEN["vocab_size"], size=SENTENCE_TOKENS)
            started = time.perf_counter()
            encoder.encode(tokens.tolist())
            seconds = time.perf_counter() - started
            before, used = used, resource.getrusage(resource.RUSAGE_CHILDREN)
            cpu = used.ru_utime + used.ru_stime - before.ru_utime - before.ru_stime
            print(
                f"{seconds:.2f} s on {len(os.sched_getaffinity(0))} cores, {cpu:.1f} CPU s, "
                f"{used.ru_maxrss / 2**20:.2f} GiB resident at most",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("compile", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--bundle", help="With `compile`: any bundle, whose manifest is the template."
    )
    parser.add_argument("--sentences", type=int, default=3)
    arguments = parser.parse_args()
    manifest_file = arguments.folder / "manifest.json"
    if arguments.step == "compile":
        template = Bundle.open(arguments.bundle or "").manifest
        compile_programs(arguments.folder)
        manifest_file.write_bytes(msgspec.json.encode(template))
    else:
        template = msgspec.json.decode(manifest_file.read_bytes(), type=format_.Manifest)
        time_sentences(arguments.folder, template, arguments.sentences)
