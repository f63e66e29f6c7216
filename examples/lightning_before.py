"""A Lightning module that tags padded sentences. `lightning_after.py` trains it to the same weights."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

PAD = 0


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(10, 16), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens))[0])

    def training_step(self, batch):
        tokens, tags = batch
        return F.cross_entropy(self(tokens).transpose(1, 2), tags, ignore_index=PAD)

    def validation_step(self, batch):
        tokens, tags = batch
        right = (self(tokens).argmax(-1) == tags)[tags != PAD]
        self.log("accuracy", right.float().mean(), batch_size=len(right), prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)]


def collate(examples):
    return [pad_sequence(field, batch_first=True, padding_value=PAD) for field in zip(*examples, strict=True)]


torch.manual_seed(0)
sentences = [torch.randint(1, 10, (length,)) for length in torch.randint(2, 20, (300,))]
examples = [(tokens, 1 + (tokens.cummax(0).values == tokens)) for tokens in sentences]  # is it the highest so far?
model = Tagger()

trainer = lightning.Trainer(max_epochs=4, gradient_clip_val=0.5, default_root_dir="runs")
trainer.fit(
    model, DataLoader(examples[:256], 32, collate_fn=collate), DataLoader(examples[256:], 32, collate_fn=collate)
)
