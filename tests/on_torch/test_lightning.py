import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import curry_train as curry
from curry_train.integrations.lightning import CurryCallback
from running import curry as run

SCRIPT = """
import lightning, torch

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        self.log("size", 1.0)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def fit(**options):
    torch.manual_seed(0)
    x, module = torch.randn(640, 6), Module()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), 16, shuffle=True)
    lightning.Trainer(max_epochs=2, accelerator="cpu", enable_progress_bar=False, **options).fit(module, loader)
    return module
"""
FAULTY = SCRIPT.replace("self.net(batch[0])", "self.net(batch[0]).softmax(1)")


def fit(source, **options):
    scope = {}
    exec(source, scope)
    return scope["fit"](enable_checkpointing=False, **options)


def test_an_unmodified_script_under_both_commands(tmp_path):
    assert "logits =" in run(tmp_path, "check", source=FAULTY + "fit()").blamed("softmax-before-cross-entropy")
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
    watched = run(tmp_path, "watch", source=SCRIPT + "fit()")
    assert (watched.codes, watched.status_of("DEAD")) == ([], "passed")


def test_the_callback_blocks_a_fault():
    with pytest.raises(curry.PreflightError, match="softmax"):
        fit(FAULTY, logger=False, callbacks=[CurryCallback()])


def test_the_callback_logs_and_changes_nothing(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "board") as writer:
        watched = fit(SCRIPT, logger=CSVLogger(tmp_path), callbacks=[CurryCallback(tensorboard=writer)])
    assert all(map(torch.equal, watched.parameters(), fit(SCRIPT, logger=False).parameters()))
    assert "curry/gradient_norm" in next(tmp_path.rglob("metrics.csv")).read_text()
    assert b"curry/gradient_norm" in next((tmp_path / "board").iterdir()).read_bytes()
    assert isinstance(CurryCallback(), lightning.Callback)
