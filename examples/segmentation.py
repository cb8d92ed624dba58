"""Per-pixel outputs: segment the high-intensity pixels of noisy digits. The label 255 is ignored."""

import torch
from digits import train_set
from torch import nn

import tailwise

clean = train_set.tensors[0].view(-1, 8, 8)
images, masks = (clean + 0.1 * torch.randn_like(clean))[:, None], (clean > 0.9).long()
counts = masks.flatten().bincount()
masks[:, 0] = 255

model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 2, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
criterion = tailwise.OLMLoss(alpha=2.0, class_counts=counts, ignore_index=255)  # was: nn.CrossEntropyLoss(…)

for _ in range(40):
    optimizer.zero_grad()
    criterion(model(images[:300]), masks[:300]).backward()
    optimizer.step()
is_correct = model(images[300:]).argmax(1) == masks[300:]
score = sum(is_correct[masks[300:] == label].float().mean().item() for label in (0, 1)) / 2
print(f"Balanced pixel accuracy: {score:.1%}")
