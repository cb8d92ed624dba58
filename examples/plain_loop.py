import torch
from digits import build_model, counts, evaluate_model, train_set
from torch.utils.data import DataLoader

import tailwise

model = build_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
criterion = tailwise.OLMLoss(alpha=2.0, class_counts=counts)  # was: torch.nn.CrossEntropyLoss()

for _ in range(15):
    for inputs, labels in DataLoader(train_set, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step()
score = evaluate_model(model)
