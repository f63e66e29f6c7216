"""`loop_before.py` on samplewise. It now splits its batches, logs, resumes after a kill, and runs under torchrun."""

import torch
from torch import nn
from torch.nn import functional as F

import samplewise as sw

sw.setup(seed=0)
points = torch.randn(1200, 2)
inside = (points.norm(dim=1) < 1.2).long()
train, valid = (points[:1000], inside[:1000]), (points[1000:], inside[1000:])
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))


def objective(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}


learner = sw.Learner(
    torch.optim.AdamW(model.parameters()), lr=sw.cosine(0.05, over="160 steps"), clip=sw.GlobalNorm(0.5)
)
trainer = sw.Trainer(model, objective, learner, run_dir="runs/loop")
batches = sw.Batches(train, size=64, micro_size=24, shuffle=False)
metrics = trainer.fit(batches, until="10 epochs", validation=sw.Batches(valid, size=200))
