"""GPT-2 (Radford et al., 2019) as a user would write it, with the weights of distilgpt2."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12


def pretrained_weights():
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {
        name.removeprefix("transformer."): x
        for name, x in stored.items()
        if not name.endswith(".attn.bias")  # the causal mask
    }


def tokenize(text):
    return np.int32(Tokenizer.from_pretrained(MODEL).compile().encode(text).ids)


def hidden_states(weights, tokens):
    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name, x):
        standard = jax.nn.standardize(x, algorithm="stable")
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][jnp.arange(len(tokens))]
    for block in (f"h.{number}" for number in range(LAYERS)):
        heads = dense(f"{block}.attn.c_attn", normalize(f"{block}.ln_1", x))
        query, key, value = jnp.split(heads.reshape(len(x), 3 * HEADS, -1), 3, axis=1)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(f"{block}.attn.c_proj", attended.reshape(x.shape))
        wide = dense(f"{block}.mlp.c_fc", normalize(f"{block}.ln_2", x))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(wide))
    return normalize("ln_f", x)


def next_token_loss(weights, tokens):
    logits = hidden_states(weights, tokens[:-1]) @ weights["wte.weight"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], axis=1).mean()
