import pytest

from curry_core.config import CRASH_CODES
from on_torch.scripts import (
    ADVERSARIAL,
    BY_HAND,
    CLASSIFIER,
    DENOISER,
    FORECASTER,
    GRAPH,
    IMAGES,
    LANGUAGE_MODEL,
    LONG_EPOCH,
    PADDED,
    Q_LEARNING,
    RECURRENT,
    SAMPLED,
    SLOW_EPOCH,
    WINDOWS,
    WORKERS,
)
from running import assert_one_finding, curry, edited

ZERO, STEP, BACKWARD = "        optimizer.zero_grad()\n", "        optimizer.step()\n", "        loss.backward()\n"
CLIP = "        nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
MADE, SPLIT, HEAD = "model = Net()\n", "train_set, val_set =", "self.head(h)"

LOOP, FETCH = "for step in range(100):\n", "xb, yb = get_batch()\n"

SAMPLE = "torch.distributions.Normal(mean, spread.exp()).sample() + 0.1 * spread"

# code, what the blamed line holds, the script, and the edits that plant the fault
FAULTS = [
    ("gradients-not-cleared", "step()", CLASSIFIER, ZERO, ""),
    ("gradients-not-cleared", "-= 0.1", BY_HAND, "        w.grad = None\n", ""),
    ("gradients-cleared-before-step", "zero_grad", CLASSIFIER, ZERO, "", STEP, ZERO + STEP),
    ("optimizer-never-steps", "backward", CLASSIFIER, STEP, ""),
    ("clipping-misplaced", "clip_grad", CLASSIFIER, CLIP + STEP, STEP + CLIP),
    ("schedule-collapses", "schedule.step", CLASSIFIER, "    schedule.step()", "        schedule.step()"),
    ("loss-keeps-graph", "total +=", CLASSIFIER, "loss.item()", "loss"),
    ("optimizer-misses-parameter", "self.blocks =", CLASSIFIER, "nn.ModuleList(", "list("),
    ("optimizer-misses-parameter", "AdamW", CLASSIFIER, "total = 0", "total, model = 0, copy.deepcopy(model)"),
    ("frozen-weights-move", "requires_grad", CLASSIFIER, MADE, MADE + "model.first.requires_grad = False\n"),
    ("gradient-cut", "numpy", CLASSIFIER, HEAD, "self.head(torch.from_numpy(h.detach().numpy() * 2))"),
    ("gradient-cut", "round", CLASSIFIER, ".tanh()", ".tanh().round()"),
    ("gradient-cut", "item", CLASSIFIER, "model(xb), yb)", "model(xb), yb) + 0.1 * model.head.weight.norm().item()"),
    (
        "unused-layer",
        "self.spare",
        CLASSIFIER,
        "        self.drop =",
        "        self.spare = nn.Linear(16, 16)\n        self.drop =",
    ),
    (
        "mode-not-applied",
        "def train",
        CLASSIFIER,
        "    def forward",
        "    def train(self, mode=True):\n        self.training = mode\n\n    def forward",
    ),
    ("dropout-in-eval", "F.dropout", CLASSIFIER, "self.drop(self", "F.dropout(self"),
    ("validation-in-training-mode", "model(xv)", CLASSIFIER, "    model.eval()\n", ""),
    ("training-in-eval-mode", "model.eval", CLASSIFIER, "    model.train()\n", ""),
    ("softmax-before-cross-entropy", "softmax", CLASSIFIER, HEAD, HEAD + ".softmax(1)"),
    ("wrong-loss-input", "nll_loss", CLASSIFIER, "F.cross_entropy(model(xb)", "F.nll_loss(model(xb)"),
    ("activation-on-logits", "self.head", CLASSIFIER, HEAD, HEAD + ".relu()"),
    ("softmax-over-batch", "log_softmax", CLASSIFIER, HEAD, HEAD + ".log_softmax(0)", "F.cross_entropy", "F.nll_loss"),
    (
        "loss-broadcast",
        "loss =",
        CLASSIFIER,
        "F.cross_entropy(model(xb), yb)",
        "(model(xb)[:, :1] - yb).square().mean()",
        "[:, :1] - yb",
        "[:, :1] - yb.float()",
    ),
    ("index-out-of-range", "loss =", BY_HAND, "> 0).float()", "> 0).float() * 2 - 1"),
    ("initial-loss", "normal_", CLASSIFIER, MADE, MADE + "nn.init.normal_(model.head.weight, std=20)\n"),
    ("samples-mixed", "reshape", CLASSIFIER, ".tanh()", ".tanh().T.reshape(-1, 16)"),
    ("sees-future", "attention", LANGUAGE_MODEL, ", is_causal=True", ""),
    ("labels-not-shifted", "cross_entropy", LANGUAGE_MODEL, "tokens[:, 1:]", "tokens[:, :-1]"),
    ("identical-units", "w1 =", BY_HAND, "torch.randn(6, 8)", "torch.ones(6, 8)", "torch.randn(8)", "torch.ones(8)"),
    ("train-validation-overlap", "val_loader =", CLASSIFIER, "x[2001:], y[2001:]", "x[1800:], y[1800:]"),
    ("fitted-before-split", "x.mean", CLASSIFIER, SPLIT, "x = (x - x.mean(0)) / x.std(0)\n" + SPLIT),
    (
        "labels-shuffled-apart",
        "randperm",
        CLASSIFIER,
        SPLIT,
        "x, y = x[torch.randperm(2400)], y[torch.randperm(2400)]\n" + SPLIT,
    ),
    ("labels-shuffled-apart", "randperm", CLASSIFIER, SPLIT, "x = x[torch.randperm(2400)]\n" + SPLIT),
    ("loss-keeps-graph", "total =", CLASSIFIER, "total += loss.item()", "total = 0.9 * total + 0.1 * loss"),
    ("train-validation-overlap", "idx_val =", GRAPH, "arange(40, 90)", "arange(20, 90)"),
    ("gradient-cut", "detach", GRAPH, "first(x))", "first(x).detach())"),
    ("training-in-eval-mode", "model.eval", LONG_EPOCH, "    model.train()\n", ""),
    ("training-in-eval-mode", "model.eval", SLOW_EPOCH, "    model.train()\n", ""),
    ("validation-in-training-mode", "model(xv)", LONG_EPOCH, "    model.eval()\n", ""),
    ("validation-in-training-mode", "model(xv)", SLOW_EPOCH, "    model.eval()\n", ""),
    ("same-batch", "get_batch", SAMPLED, LOOP + "    " + FETCH, FETCH + LOOP),
    ("labels-shuffled-apart", "x[order]", SAMPLED, "y = y[order]\n", ""),
    ("labels-shuffled-apart", "shuffle(y)", SAMPLED, "y = y[order]", "rng.shuffle(y)"),
    ("images-scrambled", "reshape", IMAGES, "transpose(0, 3, 1, 2)", "reshape(-1, 3, 12, 12)"),
    ("softmax-wrong-axis", "overlap =", IMAGES, "softmax(1)", "softmax(-1)"),
    ("plateau-wrong-way", "Plateau", IMAGES, ', "max"', ""),
    ("validation-scaled-differently", "test_loader =", IMAGES, "32, True", "32, False"),
    ("train-validation-overlap", "in test_loader:", IMAGES, "in train_loader:", "in test_loader:"),
    (
        "reshape-swaps-axes",
        "q, k, v",
        FORECASTER,
        "(16, 10, 3, 4).transpose(1, 2)",
        "(16, 3, 10, 4)",
        "part.view",
        "part.reshape",
    ),
    ("reshape-swaps-axes", "mixed.reshape", FORECASTER, "mixed.transpose(1, 2)", "mixed"),
    ("softmax-wrong-axis", "softmax", FORECASTER, "softmax(-1)", "softmax(-2)"),
    ("target-in-inputs", "target =", FORECASTER, "[:, 10:]", "[:, 9:10]"),
    ("loss-sign", "loss =", FORECASTER, "loss = F", "loss = -F"),
    ("schedule-collapses", "scheduler.step", FORECASTER, "0.999", "0.95"),
    ("schedule-stalls", "ExponentialLR", FORECASTER, "    scheduler.step()\n", ""),
    ("schedule-stalls", "schedule.step", CLASSIFIER, "StepLR(optimizer, 10, 0.1)", "OneCycleLR(optimizer, 0.1, 3030)"),
    (
        "state-discarded",
        "Adam",
        DENOISER,
        "    optimizer.zero",
        "    optimizer = torch.optim.Adam(layers.parameters())\n    optimizer.zero",
    ),
    ("random-key-reused", "seed(1)", DENOISER, "seed(step)", "seed(1)"),
    ("wrong-noise", "code =", DENOISER, "randn_like(mean)", "rand_like(mean)"),
    ("wrong-noise", "noise =", DENOISER, "randn_like(clean)", "rand_like(clean)"),
    ("wrong-noise", "mse_loss", DENOISER, "(code), noise)", "(code), torch.randn_like(clean))"),
    ("bootstrap-mask-inverted", "target =", Q_LEARNING, "(1 - done)", "done"),
    ("no-gradient", "backward", BY_HAND, "loss.backward()", "(0 * loss).backward()"),
    (
        "loss-broadcast",
        "== yv",
        CLASSIFIER,
        "F.cross_entropy(model(xv), yv)",
        "guess = model(xv).argmax(1, True)\n            guess == yv",
    ),
    ("broken-graph", "= cell(", RECURRENT, "    state = state.detach()\n", ""),
    ("broken-graph", "+= 1", RECURRENT, "sigmoid()\n", "sigmoid()\n    guess += 1\n"),
    ("gradient-cut", "guess =", RECURRENT, "state.sigmoid()", "state.detach().sigmoid()"),
    (
        "wrong-dimension",
        "torch.cat",
        CLASSIFIER,
        "h = self.drop(self.blocks[0](h).relu())",
        "a = h[:, :8]\n        h = torch.cat([a, a])",
    ),
    ("gradient-cut", "autograd.grad", ADVERSARIAL, ", create_graph=True", ""),
    ("gradient-cut", "made.detach", ADVERSARIAL, "critic(made)", "critic(made.detach())"),
    ("targets-out-of-reach", "Tanh", ADVERSARIAL, ".clamp(-1, 1)", ""),
    ("targets-out-of-reach", "sigmoid", WINDOWS, "-1]), windows", "-1]).sigmoid(), windows"),
    ("copy-is-alias", "target_net =", ADVERSARIAL, "copy.deepcopy(net)", "net"),
    ("copy-is-alias", "best =", WINDOWS, "copy.deepcopy(model.state_dict())", "model.state_dict()"),
    ("fitted-before-split", "series.mean", WINDOWS, "series[:300]", "series"),
    ("train-validation-overlap", "val_loss =", WINDOWS, "error(val_windows)", "error(train_windows)"),
    ("padding-mask-inverted", "padding =", PADDED, "ids == 0", "ids != 0"),
    ("gradient-cut", "sample()", DENOISER, "code = mean +", "code = 0.1 * mean + " + SAMPLE + "  #"),
    ("unscaled-inputs", "model(xb)", CLASSIFIER, SPLIT, "x = x * 90\n" + SPLIT),
    ("non-finite-inputs", "model(xb)", CLASSIFIER, SPLIT, "x[:, 3] = np.nan\n" + SPLIT),
    ("single-class-batches", "train_loader =", CLASSIFIER, "(2400,))", "(2400,)).sort().values", ", shuffle=True", ""),
    (
        "workers-repeat-randomness",
        "DataLoader",
        WORKERS,
        "Noisy()\n",
        "Noisy()\ndataset.rng = np.random.default_rng(0)\n",
    ),
    (
        "same-batch",
        "next(iter",
        CLASSIFIER,
        ", shuffle=True",
        "",
        "for xb, yb in train_loader:\n",
        "for _ in range(50):\n        xb, yb = next(iter(train_loader))\n",
    ),
    ("index-out-of-range", "y + 1", CLASSIFIER, SPLIT, "y = y + 1\n" + SPLIT),
    ("index-out-of-range", "nn.Embedding", LANGUAGE_MODEL, "Embedding(30", "Embedding(29"),
    ("wrong-loss-input", "loss =", BY_HAND, "_with_logits", ""),
    ("wrong-dimension", "squeeze", CLASSIFIER, ".tanh()", ".tanh().squeeze()"),
    ("wrong-device-or-dtype", "from_numpy", CLASSIFIER, SPLIT, "x = torch.from_numpy(np.ones((2400, 12)))\n" + SPLIT),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[0])
def test_a_fault_gives_one_finding_on_its_line(fault, tmp_path):
    assert_one_finding(tmp_path, *fault)


TWINS = [script for script in dict.fromkeys(fault[2] for fault in FAULTS) if script is not SLOW_EPOCH]


@pytest.mark.parametrize("script", TWINS, ids=range(len(TWINS)))
def test_the_healthy_twin_passes_the_same_rules(script, tmp_path):
    ran = curry(tmp_path, "check", source=script)
    assert (ran.status, ran.codes) == (0, []), ran.output
    rules = {code for code, _, own, *_ in FAULTS if own is script and code not in CRASH_CODES}
    assert {code: ran.status_of(code) for code in rules} == dict.fromkeys(rules, "passed")
    assert "PUBLISHED" not in ran.output


SPARE = "        self.spares = {'unused': nn.Dropout()}\n        self.drop ="
LOOK_ALIKES = {
    "a spare layer that never runs": (CLASSIFIER, "        self.drop =", SPARE),
    "dropout switched on to sample": (CLASSIFIER, "    model.eval()\n", "    model.eval()\n    model.drop.train()\n"),
    "default weights over a sum": (SAMPLED, "model(xb), yb", "model(xb) * 7, yb"),
    "a branch that isn't taken": (
        WINDOWS,
        "    best = ",
        "    if False:\n        best = model.state_dict()\n    best = ",
    ),
    "frames stacked": (WINDOWS, "GRU(2, 8", "GRU(8, 8", "windows[:, :8]", "windows[:, :8].reshape(-1, 2, 8)"),
    "an adversarial input": (
        ADVERSARIAL,
        "10 * (slope.norm(dim=1) - 1).square()",
        "critic(real + slope.detach().sign())",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_only_looks_like_a_fault_is_quiet(name, tmp_path):
    ran = curry(tmp_path, "check", source=edited(*LOOK_ALIKES[name]))
    assert (ran.status, ran.codes) == (0, []), ran.output


def test_the_rules_of_the_loss_are_skipped_where_none_is_recognised(tmp_path):
    ran = curry(tmp_path, "check", source=edited(RECURRENT, "state.sigmoid()", "state.square()"))
    codes = ("softmax-before-cross-entropy", "activation-on-logits", "wrong-loss-input", "softmax-over-batch")
    assert (ran.status, {ran.status_of(code) for code in codes}) == (0, {"skipped"}), ran.output


def test_what_was_not_reached_is_skipped(tmp_path):
    ran = curry(tmp_path, "check", source=SLOW_EPOCH)
    ends = [ran.status_of(code) for code in ("validation-in-training-mode", "schedule-collapses")]
    assert (ran.codes, ends) == ([], ["skipped", "skipped"]), ran.output


@pytest.mark.parametrize("ending", ["import time; time.sleep(200)", "raise KeyError", "raise SystemExit(3)"])
def test_what_follows_training_neither_fails_nor_stalls_a_check_that_looks_ahead(ending, tmp_path):
    ran = curry(tmp_path, "check", source=BY_HAND + f"accuracy = 0\n{ending}")
    assert (ran.status, ran.status_of("gradient-cut")) == (0, "passed"), ran.output
