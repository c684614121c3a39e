import pytest

from on_torch.scripts import BY_HAND, CLASSIFIER, GRAPH, LANGUAGE_MODEL, LONG_EPOCH, SAMPLED, SLOW_EPOCH, WORKERS
from running import assert_one_finding, curry

ZERO, STEP, BACKWARD = "        optimizer.zero_grad()\n", "        optimizer.step()\n", "        loss.backward()\n"
CLIP = "        nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
MADE, SPLIT, HEAD = "model = Net()\n", "train_set, val_set =", "self.head(h)"

LOOP, FETCH = "for step in range(100):\n", "xb, yb = get_batch()\n"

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


@pytest.mark.parametrize(
    "script", [CLASSIFIER, LANGUAGE_MODEL, BY_HAND, WORKERS, GRAPH, LONG_EPOCH, SAMPLED], ids=range(7)
)
def test_the_healthy_twin_passes_the_same_rules(script, tmp_path):
    ran = curry(tmp_path, "check", source=script)
    assert (ran.status, ran.codes) == (0, []), ran.output
    rules = {code for code, _, own, *_ in FAULTS if own is script and not code.startswith("wrong-d")}
    assert {code: ran.status_of(code) for code in rules} == dict.fromkeys(rules, "passed")
    assert "PUBLISHED" not in ran.output


def test_what_was_not_reached_is_skipped(tmp_path):
    ran = curry(tmp_path, "check", source=SLOW_EPOCH)
    ends = [ran.status_of(code) for code in ("validation-in-training-mode", "schedule-collapses")]
    assert (ran.codes, ends) == ([], ["skipped", "skipped"]), ran.output


@pytest.mark.parametrize("ending", ["import time; time.sleep(200)", "raise KeyError", "raise SystemExit(3)"])
def test_what_follows_training_neither_fails_nor_stalls_a_check_that_looks_ahead(ending, tmp_path):
    ran = curry(tmp_path, "check", source=BY_HAND + f"accuracy = 0\n{ending}")
    assert (ran.status, ran.status_of("gradient-cut")) == (0, "passed"), ran.output
