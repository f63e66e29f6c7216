"""`lightning_before.py` on samplewise: the module is a plain one again, and its two steps are one function."""

import torch
from torch import nn
from torch.nn import functional as F

import samplewise as sw

PAD = 0


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(10, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens))[0])


def objective(model, batch):
    tokens, tags = batch
    logits, tags = model(tokens)[tags != PAD], tags[tags != PAD]
    # One loss per token, so that a micro-batch of short sentences does not count as much as one of long ones.
    return {"loss": F.cross_entropy(logits, tags, reduction="none"), "accuracy": logits.argmax(-1) == tags}


sw.setup(seed=0)
sentences = [torch.randint(1, 10, (length,)) for length in torch.randint(2, 20, (300,))]
examples = [(tokens, 1 + (tokens.cummax(0).values == tokens)) for tokens in sentences]  # is it the highest so far?
model = Tagger()

rate = sw.exponential(0.02, 0.5, every="2 epochs", staircase=True)
learner = sw.Learner(torch.optim.Adam(model.parameters()), lr=rate, clip=sw.GlobalNorm(0.5))
trainer = sw.Trainer(model, objective, learner, run_dir="runs/tagger")
metrics = trainer.fit(
    sw.Batches(examples[:256], size=32, micro_size=8, shuffle=False, collate=sw.pad(PAD)),
    until="4 epochs",
    validation=sw.Batches(examples[256:], size=32, collate=sw.pad(PAD)),
)
