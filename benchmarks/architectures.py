"""Compare `huggingface.log_probs` with the model's own loss, on every causal architecture that builds tiny."""

import argparse
import signal
import warnings
from collections import Counter

import torch
import transformers

from samplewise.integrations.huggingface import log_probs, sample
from samplewise.integrations.huggingface.ways import ways_of

SIZES = {
    64: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size n_embd d_model dim embed_dim word_embed_proj_dim emb_dim embedding_size attention_hidden_size",
    24: "intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp shared_intermediate_size",
    8: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank rotary_dim "
    "hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.1: "initializer_range",
}
ROWS = [
    [1, 5, 6, 7, 8, 9, 10, 11, 12],
    [1, 5, 6, 7, 20, 21],
    [1, 5, 6, 7, 20, 22, 23, 24],
    [1, 5, 30],
    [40, 41, 42, 43],
]


def shrunk(config):
    own = config.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in own}
    sizes = {name: size for name, size in sizes.items() if not isinstance(own[name], list) or name.endswith("_id")}
    if own.get("kv_lora_rank"):
        sizes.pop("head_dim", None)
    inner = {name: shrunk(each) for name in config.sub_configs if (each := getattr(config, name, None)) is not None}
    return sizes | inner | ({"is_decoder": True} if "is_decoder" in own else {}) | {"model_type": config.model_type}


def tiny(architecture, **changes):
    sizes = shrunk(transformers.AutoConfig.for_model(architecture)) | changes
    config = transformers.AutoConfig.for_model(**sizes | {"model_type": architecture})
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > 30_000_000:
            raise ValueError("it does not shrink")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def batch_of(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True)
    labels = tokens.masked_fill((tokens == 0) | (tokens == 6), -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def with_gradient(model, values):
    """Each token gets another weight, as in preference tuning."""
    total = (values * torch.linspace(0.5, 1.5, values.numel()).view(values.shape)).sum()
    gradients = torch.autograd.grad(
        total, [each for each in model.parameters() if each.requires_grad], allow_unused=True
    )
    return values.detach(), gradients


def by_the_model(model, batch):
    """Row by row, without padding."""
    values = torch.zeros(batch["labels"].shape, dtype=model.dtype)
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        logits = model(input_ids=batch["input_ids"][row, None, :length], use_cache=False).logits[0, :-1]
        values[row, 1:length] = -torch.nn.functional.cross_entropy(
            logits, batch["labels"][row, 1:length], reduction="none"
        )
    return values


def error(found, expected):
    pairs = [(a, b) for a, b in zip(found[1], expected[1], strict=True) if a is not None and b is not None]
    gap, size = (torch.stack(each).norm() for each in zip(*(((a - b).norm(), b.norm()) for a, b in pairs), strict=True))
    return max(float(gap / size), float((found[0] - expected[0]).norm() / expected[0].norm()))


def outcome(architecture):
    try:
        model, batch = tiny(architecture), batch_of(ROWS)
        expected = with_gradient(model, by_the_model(model, batch))
        padded = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        if not torch.allclose(
            padded[3, :3], model(input_ids=torch.tensor(ROWS[3:4]), use_cache=False).logits, atol=1e-4
        ):
            return "sees its own padding", 0.0
    except Exception:
        return "does not build", 0.0
    off, ways = error(with_gradient(model, log_probs(model, batch)), expected), ways_of(model)
    if ways.takes_trees:
        for prompt, [answer] in zip(ROWS, sample(model, ROWS, max_new_tokens=4, temperature=0, stop=[]), strict=True):
            logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
            off = max(off, float((logits.max(-1).values - logits[range(4), answer]).max().detach()))
    return ("tree" if ways.takes_trees else "rows") + (", logits in chunks" if ways.head else ", whole logits"), off


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*")
    names = (
        parser.parse_args().architectures or transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    counts = Counter()
    for name in names:
        signal.alarm(30)
        try:
            way, off = outcome(name)
        except Exception as failure:
            way, off = f"raises {failure!r:.80}", 1.0
        counts[way if off < 1e-4 else "WRONG"] += 1
        print(f"{name:28}{way:28}{off:.0e}{' WRONG' * (not off < 1e-4)}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
