"""A plain PyTorch loop. `loop_after.py` trains the same model to the same weights."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
points = torch.randn(1200, 2)
inside = (points.norm(dim=1) < 1.2).long()
train, valid = (points[:1000], inside[:1000]), (points[1000:], inside[1000:])
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

loader = DataLoader(TensorDataset(*train), batch_size=64)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=160)

for epoch in range(10):
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    model.eval()
    with torch.no_grad():
        accuracy = (model(valid[0]).argmax(1) == valid[1]).float().mean().item()
    print(f"epoch {epoch + 1}: accuracy {accuracy:.3f}")
