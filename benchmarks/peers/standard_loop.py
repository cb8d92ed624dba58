"""The standard CIFAR-LT recipe as it is usually written. Prints images per second over BATCHES batches.

python standard_loop.py TRAIN.parquet BATCHES
"""

import io
import sys
import time
from itertools import islice

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision import transforms


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.extra = (out_channels - in_channels) // 2
        self.first = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, out_channels // in_channels, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.second = nn.Sequential(
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)
        )

    def forward(self, x):
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return F.relu(self.second(F.relu(self.first(x))) + shortcut)


class CifarDataset(torch.utils.data.Dataset):
    def __init__(self, path):
        table = pq.read_table(path)
        self.images = [Image.open(io.BytesIO(cell["bytes"])).convert("RGB") for cell in table["img"].to_pylist()]
        self.labels = table["fine_label"].to_pylist()
        steps = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.transform = transforms.Compose([*steps, transforms.Normalize(0.48, 0.25)])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]


if __name__ == "__main__":
    widths = [16] * 5 + [32] * 5 + [64] * 5
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *map(ResidualBlock, [16, *widths], widths),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 100)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=2e-4)
    loader, batch_count = torch.utils.data.DataLoader(CifarDataset(sys.argv[1]), 128, shuffle=True), int(sys.argv[2])
    for step, (images, labels) in enumerate(islice(loader, batch_count + 2), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if step == 2:  # The first steps are warm-up.
            start = time.perf_counter()
    print(128 * batch_count / (time.perf_counter() - start))
