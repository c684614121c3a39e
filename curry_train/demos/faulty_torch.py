"""A classifier that trains without an error message, and has two faults."""

import torch
from torch import nn

torch.manual_seed(0)
labels = torch.randint(10, (640,))
inputs = torch.randn(10, 32)[labels] + torch.randn(640, 32)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Linear(32, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(x).relu()).softmax(-1)


model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _epoch in range(100):
    for batch in torch.randperm(640).split(32):
        loss = nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
        loss.backward()
        optimizer.step()
