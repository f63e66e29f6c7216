"""Fine-tune Hugging Face's distilgpt2 on the lines of a text file: `python examples/fine_tune_gpt2.py lines.txt`.

With `--dropout 0`, every `--micro-batch` gives the same weights, so choose the largest that fits in memory.
"""

from pathlib import Path

import torch
import tyro
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import samplewise as sw

NAME = "distilbert/distilgpt2"
IGNORE = -100


def objective(model, batch):
    tokens, targets = batch
    real = targets != IGNORE
    # The padding is on the right, where a causal model never looks. The wide output layer skips it altogether.
    hidden = model.transformer(tokens, attention_mask=real, use_cache=False).last_hidden_state
    loss = sw.mean(F.cross_entropy(model.lm_head(hidden[real]), targets[real], reduction="none"))
    return {"loss": loss, "perplexity": sw.perplexity(loss)}


def fine_tune(
    text: Path, /, micro_batch: int = 4, dropout: float = 0.1, until: str = "3 epochs", run: Path | None = None
):
    """With --run, it checkpoints in that folder, and leaves the model in RUN/pretrained for `from_pretrained`."""
    sw.setup(seed=0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, embd_pdrop=dropout, attn_pdrop=dropout, resid_pdrop=dropout)

    end = tokenizer.eos_token_id
    lines = [line for line in text.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    encoded = tokenizer(lines, truncation=True, max_length=tokenizer.model_max_length - 1).input_ids
    examples = [(torch.tensor([end, *ids]), torch.tensor([*ids, end])) for ids in encoded]
    batches = sw.Batches(examples, size=16, micro_size=micro_batch, collate=sw.pad(end, IGNORE))

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, eps=1e-6)
    trainer = sw.Trainer(model, objective, sw.Learner(optimizer, clip=sw.GlobalNorm(1.0)), run_dir=run, keep=1)
    trainer.fit(batches, until=until)
    if run is not None and trainer.workers.is_leader:
        model.save_pretrained(run / "pretrained")
        tokenizer.save_pretrained(run / "pretrained")
    return trainer


if __name__ == "__main__":
    tyro.cli(fine_tune)
