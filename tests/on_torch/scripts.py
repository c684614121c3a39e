"""Correct training scripts. Each fault in the tests is a small edit of one, which is thus its healthy twin."""

CLASSIFIER = """
import copy
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
y = torch.randint(4, (2400,))
x = torch.randn(4, 12)[y] + torch.randn(2400, 12)
train_set, val_set = TensorDataset(x[:2001], y[:2001]), TensorDataset(x[2001:], y[2001:])
train_loader = DataLoader(train_set, 20, shuffle=True)
val_loader = DataLoader(val_set, 50)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(12, 16)
        self.blocks = nn.ModuleList([nn.Linear(16, 16)])
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        h = self.first(x).tanh()
        h = self.drop(self.blocks[0](h).relu())
        return self.head(h)

model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.1)
total = 0
for epoch in range(30):
    model.train()
    for xb, yb in train_loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(xb), yb)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        total += loss.item()
    schedule.step()
    model.eval()
    with torch.no_grad():
        for xv, yv in val_loader:
            F.cross_entropy(model(xv), yv)
print("PUBLISHED")
"""

LANGUAGE_MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, qkv, head = nn.Embedding(30, 16), nn.Linear(16, 48), nn.Linear(16, 30)
optimizer = torch.optim.Adam(nn.ModuleList([embed, qkv, head]).parameters())
for step in range(100):
    tokens = torch.randint(30, (6, 11))
    h = embed(tokens[:, :-1])
    h = h + F.scaled_dot_product_attention(*qkv(h).chunk(3, -1), is_causal=True)
    loss = F.cross_entropy(head(h).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

BY_HAND = """
import torch

torch.manual_seed(0)
x = torch.randn(400, 6)
y = (x.sum(1) > 0).float()
w1 = (torch.randn(6, 8) / 3).requires_grad_()
w2 = (torch.randn(8) / 3).requires_grad_()
for step in range(100):
    rows = torch.randint(400, (16,))
    loss = torch.nn.functional.binary_cross_entropy_with_logits((x[rows] @ w1).tanh() @ w2, y[rows])
    loss.backward()
    for w in (w1, w2):
        w.data -= 0.1 * w.grad
        w.grad = None
"""

LONG_EPOCH = CLASSIFIER.replace("in train_loader:", "in zip(x[:2000].split(20), y[:2000].split(20)):")

SLOW_EPOCH = LONG_EPOCH.replace("        total +=", "        time.sleep(0.15)\n        total +=").replace(
    "import copy", "import copy, time"
)

SAMPLED = """
import numpy as np
import torch

torch.manual_seed(0)
rng = np.random.default_rng(0)
y = rng.integers(3, size=600)
x = (rng.normal(size=(3, 6))[y] + rng.normal(size=(600, 6))).astype("f")
order = rng.permutation(600)
x = x[order]
y = y[order]

def get_batch():
    rows = rng.integers(600, size=32)
    return torch.tensor(x[rows]), torch.tensor(y[rows])

model = torch.nn.Linear(6, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(100):
    xb, yb = get_batch()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(xb), yb).backward()
    optimizer.step()
"""

IMAGES = """
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

rng = np.random.default_rng(0)
torch.manual_seed(0)

def dataset(count, centred):
    images = np.sin(rng.normal(size=(count, 1, 1, 3)) + np.arange(12)[:, None, None] / 9 + np.arange(12)[:, None] / 7)
    x = torch.tensor(images.transpose(0, 3, 1, 2)).float()
    return TensorDataset(x if centred else (x + 1) / 2, (x[:, 0] * 1.4 + 1.5).long())

train_loader = DataLoader(dataset(320, True), 16, shuffle=True)
test_loader = DataLoader(dataset(32, True), 16)
model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
for epoch in range(9):
    for x, y in train_loader:
        optimizer.zero_grad()
        logits = model(x)
        overlap = (logits.softmax(1) * F.one_hot(y, 3).movedim(3, 1)).mean()
        (F.cross_entropy(logits, y) - overlap).backward()
        optimizer.step()
    with torch.no_grad():
        val_accuracy = sum((model(x).argmax(1) == y).float().mean() for x, y in test_loader)
    scheduler.step(val_accuracy)
"""

FORECASTER = """
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed, qkv, head = layers = nn.ModuleList([nn.Linear(1, 12), nn.Linear(12, 36), nn.Linear(12, 1)])
optimizer = torch.optim.Adam(layers.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
for step in range(3000):
    series = torch.randn(16, 11).cumsum(1)
    target = series[:, 10:]
    q, k, v = (part.view(16, 10, 3, 4).transpose(1, 2) for part in qkv(embed(series[:, :10, None])).chunk(3, -1))
    mixed = (q @ k.mT / 2).softmax(-1) @ v
    loss = F.mse_loss(head(mixed.transpose(1, 2).reshape(16, 10, 12).mean(1)), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
"""

DENOISER = """
import torch
from torch import nn

torch.manual_seed(0)
encode, decode = layers = nn.ModuleList([nn.Linear(6, 8), nn.Linear(4, 6)])
optimizer = torch.optim.Adam(layers.parameters())
for step in range(100):
    torch.manual_seed(step)
    clean, level = torch.randn(16, 6).sign(), torch.rand(16, 1)
    noise = torch.randn_like(clean)
    mean, spread = encode(level * clean + (1 - level) * noise).chunk(2, 1)
    code = mean + spread.exp() * torch.randn_like(mean)
    optimizer.zero_grad()
    nn.functional.mse_loss(decode(code), noise).backward()
    optimizer.step()
"""

Q_LEARNING = """
import torch

torch.manual_seed(0)
q, gamma = torch.nn.Linear(4, 2), 0.9
optimizer = torch.optim.Adam(q.parameters())
for step in range(100):
    state, after, reward, done = torch.randn(32, 4), torch.randn(32, 4), torch.rand(32), (torch.rand(32) < 0.05).float()
    target = reward + gamma * q(after).max(1).values.detach() * (1 - done)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(q(state)[:, 0], target).backward()
    optimizer.step()
"""

RECURRENT = """
import torch

torch.manual_seed(0)
cell, state = torch.nn.GRUCell(4, 8), torch.zeros(16, 8)
optimizer = torch.optim.Adam(cell.parameters())
for step in range(100):
    state = state.detach()
    state = cell(torch.randn(16, 4), state)
    guess = state.sigmoid()
    optimizer.zero_grad()
    guess.mean().backward()
    optimizer.step()
"""

ADVERSARIAL = """
import copy
import torch
from torch import nn

torch.manual_seed(0)
generator, critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh()), nn.Sequential(nn.Linear(6, 8), nn.ELU(), nn.Linear(8, 1))
net = nn.Linear(2, 2)
target_net = copy.deepcopy(net)
target_net.load_state_dict(net.state_dict())
for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
for step in range(100):
    real, fake = torch.randn(16, 6).clamp(-1, 1), generator(torch.randn(16, 3))
    between = ((real + fake) / 2).detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    for_critic.zero_grad()
    (critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
    for_critic.step()
    for_generator.zero_grad()
    made = generator(torch.randn(16, 3))
    (-critic(made).mean()).backward()
    for_generator.step()
"""

PADDED = """
import torch
from torch import nn

torch.manual_seed(0)
embed, attend, head = layers = nn.ModuleList([nn.Embedding(20, 8), nn.MultiheadAttention(8, 2), nn.Linear(8, 2)])
optimizer = torch.optim.Adam(layers.parameters())
for step in range(100):
    ids = torch.randint(1, 20, (12, 9)) * (torch.arange(9) < torch.randint(3, 8, (12, 1)))
    padding = ids == 0
    h = embed(ids).transpose(0, 1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(head(attend(h, h, h, padding)[0][0]), ids[:, 0] % 2).backward()
    optimizer.step()
"""

WINDOWS = """
import copy
import torch

torch.manual_seed(0)
series = torch.randn(400, 2).cumsum(0)
series = (series - series[:300].mean(0)) / series[:300].std(0)
train_windows, val_windows = (part.unfold(0, 9, 1).mT for part in series.split(300))
cell, head = model = torch.nn.ModuleList([torch.nn.GRU(2, 8, batch_first=True), torch.nn.Linear(8, 2)])
optimizer = torch.optim.Adam(model.parameters())

def error(windows):
    return torch.nn.functional.mse_loss(head(cell(windows[:, :8])[0][:, -1]), windows[:, 8])

for epoch in range(50):
    optimizer.zero_grad()
    error(train_windows).backward()
    optimizer.step()
    with torch.no_grad():
        val_loss = error(val_windows)
    best = copy.deepcopy(model.state_dict())
model.load_state_dict(best)
"""

GRAPH = """
import torch

torch.manual_seed(0)
x, y, adjacency = torch.randn(90, 6), torch.randint(3, (90,)), torch.eye(90).roll(1, 0).to_sparse()
idx_train = torch.arange(40)
idx_val = torch.arange(40, 90)
first, last = layers = torch.nn.ModuleList([torch.nn.Linear(6, 8), torch.nn.Linear(8, 3)])
optimizer = torch.optim.Adam(layers.parameters())
for epoch in range(100):
    optimizer.zero_grad()
    logits = last(torch.sparse.mm(adjacency, first(x)).relu())
    torch.nn.functional.cross_entropy(logits[idx_train], y[idx_train]).backward()
    optimizer.step()
"""

WORKERS = """
import numpy as np
import torch

class Noisy(torch.utils.data.Dataset):
    rng = None

    def __len__(self):
        return 160

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(torch.utils.data.get_worker_info().seed)
        return self.rng.normal(size=6).astype("f"), index % 3

dataset = Noisy()
model = torch.nn.Linear(6, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in torch.utils.data.DataLoader(dataset, 16, num_workers=2):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
"""

TWO_RANKS = """
import time
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(192, 8)
dataset = TensorDataset(x, x[:, :3].argmax(1))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, 16, sampler=sampler)
net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(6):
    sampler.set_epoch(epoch)
    for xb, yb in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(xb), yb)
        loss.backward()
        optimizer.step()
time.sleep(0.3)  # gloo's thread aborts the process if it frees its last work while Python shuts down
dist.destroy_process_group()
"""
