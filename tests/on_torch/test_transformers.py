import pytest
import torch

from curry_train.integrations.transformers import CurryCallback
from running import curry as run

TRAINER = """
import torch, transformers

def make(folder):
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2))
    data = [{"input_ids": row[:-1], "labels": row[:-1]} for row in torch.randint(40, (240, 13))]
    args = transformers.TrainingArguments(folder, num_train_epochs=2, logging_steps=5,
        save_steps=3, save_total_limit=1, use_cpu=True, report_to=[])
    return transformers.Trainer(model, args, train_dataset=data)
"""
ACCELERATE = """
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
x, model = torch.randn(640, 6), torch.nn.Linear(6, 3)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), 16)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
for epoch in range(3):
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize("source", [TRAINER + "make('out').train()", ACCELERATE], ids=["trainer", "accelerate"])
@pytest.mark.parametrize(("command", "check"), [("check", "gradients-not-cleared"), ("watch", "STALLED")])
def test_an_unmodified_script_is_quiet(source, command, check, tmp_path):
    ran = run(tmp_path, command, source=source)
    assert (ran.status, ran.codes, ran.status_of(check)) == (0, [], "passed"), ran.output
    assert command == "watch" or not (tmp_path / "out").exists()


def test_clipping_through_accelerate_before_backward(tmp_path):
    backward = "            accelerator.backward"
    source = ACCELERATE.replace("steps=2", "steps=1").replace(
        backward, "            accelerator.clip_grad_norm_(model.parameters(), 1)\n" + backward
    )
    assert "clip_grad_norm_" in run(tmp_path, "check", source=source).blamed("clipping-misplaced")


def test_labels_shifted_twice_are_found_on_the_users_line(tmp_path):
    ran = run(
        tmp_path, "check", source=TRAINER.replace('"labels": row[:-1]', '"labels": row[1:]') + "make('out').train()"
    )
    assert '"labels": row[1:]' in ran.blamed("labels-not-shifted")


def test_the_callback_logs_and_changes_nothing(tmp_path):
    scope = {}
    exec(TRAINER, scope)
    (plain := scope["make"](tmp_path)).train()
    callback = CurryCallback().attach(watched := scope["make"](tmp_path))
    watched.train()
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    assert "curry/gradient_norm" in watched.state.log_history[0]
    assert {check.name: check.status for check in callback.preflight.report.checks}["sees-future"] == "passed"
