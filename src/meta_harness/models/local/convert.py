"""Turns a Llama checkpoint in safetensors into an int8 CTranslate2 model, with NumPy alone.

Tokens are named by their numbers. One token is added past the vocabulary, the *anchor*: it reads as the
line break that opens a reply, and it outscores every other token unless suppressed. See `ChoiceTree`.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 in which checkpoints are stored)
import numpy as np
from ctranslate2.specs import Activation, TransformerDecoderModelSpec
from numpy.typing import NDArray
from safetensors.numpy import load_file

from meta_harness.errors import ProviderRefusedError
from meta_harness.models.local.engine import ChatFormat

ANCHOR_BIAS = 1e4
REQUIRED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "rope_scaling": None,
    "quantization_config": None,
    "attention_bias": False,
    "mlp_bias": False,
}


def convert(source: Path, target: Path) -> None:
    """Fills the empty folder `target` with all that is needed to run the checkpoint in `source`."""
    config = json.loads((source / "config.json").read_bytes())
    for key, value in REQUIRED.items():
        if (config.get(key) or None) != (value or None):
            raise ProviderRefusedError(
                f"The local provider runs only SmolLM2's architecture, and {source} has {key} = "
                f"{config.get(key)!r}. Serve that model with llama-server, Ollama or vLLM, and use the "
                "openai provider."
            )
    chat = ChatFormat(source)
    spec = _build_spec(config, load_file(source / "model.safetensors"), chat)
    spec.register_vocabulary([str(token) for token in range(chat.anchor + 1)])
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = str(chat.end)
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(target))
    shutil.copyfile(source / "config.json", target / "checkpoint.json")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, target / name)


def _build_spec(config: dict[str, Any], tensors: dict[str, NDArray[Any]], chat: ChatFormat) -> Any:
    def weight(*names: str) -> NDArray[np.float32]:
        return np.concatenate([tensors[f"{name}.weight"] for name in names]).astype(np.float32)

    heads, shared_heads = config["num_attention_heads"], config["num_key_value_heads"]
    spec = TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        heads,
        activation=Activation.SWISH,
        pre_norm=True,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config["rope_theta"],
        num_heads_kv=None if shared_heads == heads else shared_heads,
    )
    decoder = spec.decoder
    embeddings = weight("model.embed_tokens")
    projection = embeddings if config.get("tie_word_embeddings") else weight("lm_head")
    rows = [*range(chat.anchor), chat.line_break]
    decoder.scale_embeddings = False
    decoder.embeddings.weight = embeddings[rows]
    decoder.projection.weight = projection[rows]
    decoder.projection.bias = np.array([0] * chat.anchor + [ANCHOR_BIAS], np.float32)
    decoder.layer_norm.gamma = weight("model.norm")
    for index, layer in enumerate(decoder.layer):
        at = f"model.layers.{index}"
        attention = layer.self_attention
        attention.layer_norm.gamma = weight(f"{at}.input_layernorm")
        attention.linear[0].weight = weight(*(f"{at}.self_attn.{part}_proj" for part in "qkv"))
        attention.linear[1].weight = weight(f"{at}.self_attn.o_proj")
        layer.ffn.layer_norm.gamma = weight(f"{at}.post_attention_layernorm")
        layer.ffn.linear_0.weight = weight(f"{at}.mlp.gate_proj")
        layer.ffn.linear_0_noact.weight = weight(f"{at}.mlp.up_proj")
        layer.ffn.linear_1.weight = weight(f"{at}.mlp.down_proj")
    return spec
