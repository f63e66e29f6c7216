"""Real pretrained models, cut down to a layer, and tiny random ones of real architectures."""

import functools

import pytest

GPT2, T5, BERT = "distilbert/distilgpt2", "google-t5/t5-small", "distilbert/distilbert-base-uncased"

_DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama": _DECODER,
    "gemma2": _DECODER | {"num_key_value_heads": 1, "head_dim": 8, "final_logit_softcapping": 0.1},
    "mixtral": _DECODER | {"num_key_value_heads": 1, "num_local_experts": 3, "experts_implementation": "eager"},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "bert": _DECODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0},
}


def tiny(head, architecture, **changes):
    """Return a model with no dropout, as in tiny("CausalLM", "llama")."""
    import transformers

    tokens = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(architecture, **tokens | _TINY[architecture] | changes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


@functools.cache
def tokenizer_of(name):
    """Skip the test if the hub is out of reach."""
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
