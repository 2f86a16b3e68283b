"""A small Qwen3.5 text encoder that reads one token a byte."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3_5TextConfig, Qwen3_5TextModel
from transformers.utils.logging import disable_progress_bar

from export_tools.synthetic.random import normal

PAD_TOKEN = "<|endoftext|>"
LAYERS = 4  # the policy reads the third state from the end


def write_text_encoder(folder: Path, width: int, seed: int) -> None:
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), PAD_TOKEN]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer, pad_token=PAD_TOKEN
    )
    wrapped.save_pretrained(folder)

    config = Qwen3_5TextConfig(
        vocab_size=len(tokens),
        hidden_size=width,
        intermediate_size=64,
        num_hidden_layers=LAYERS,
        layer_types=["full_attention"] * LAYERS,
        num_attention_heads=1,
        num_key_value_heads=1,
        pad_token_id=len(tokens) - 1,
        use_cache=False,
    )
    model = Qwen3_5TextModel(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            deviation = 0.1 if parameter.ndim == 1 else parameter.shape[1] ** -0.5
            deviation = 1.0 if name.startswith("embed_tokens") else deviation
            parameter.copy_(normal(f"{seed}/text.{name}", tuple(parameter.shape), deviation))
    disable_progress_bar()  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
