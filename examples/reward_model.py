"""Train a reward model on pairs: python examples/reward_model.py data/gsm8k/pairs.jsonl"""

import json
import sys
from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import samplewise as sw
from samplewise.integrations import huggingface

NAME = "distilbert/distilgpt2"

sw.setup(seed=0)
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=1, pad_token_id=tokenizer.pad_token_id)
with Path(sys.argv[1]).open(encoding="utf-8") as lines:
    pairs = [json.loads(line) for line in lines]


def collate(pairs):
    texts = [f"{pair['question']}\n{pair[side]}" for pair in pairs for side in ("chosen", "rejected")]
    return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))


def objective(model, batch):
    chosen, rejected = model(**batch).logits.view(-1, 2).T
    return {"loss": -F.logsigmoid(chosen - rejected), "accuracy": chosen > rejected}


keys = sw.HoldOut.keys(pair["question"] for pair in pairs)
rows = sw.HoldOut.cut(keys, validation=0.1).rows(keys)
train, valid = (
    sw.Batches([pairs[row] for row in rows[split]], size=16, micro_size=2, collate=collate)
    for split in ("train", "validation")
)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-5)
trainer = sw.Trainer(model, objective, optimizer, run_dir="runs/reward")
trainer.fit(train, until="1 epoch", validation=valid, best="accuracy")
huggingface.save_pretrained(trainer, "runs/reward/best", tokenizer)
