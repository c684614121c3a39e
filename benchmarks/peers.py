"""Other tools that watch a PyTorch step. Each is given a model and its step, and returns the step with it at work."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock


def lightning(model, step):
    from lightning.pytorch.utilities import grad_norm

    return partial(step, before_update=partial(grad_norm, model, 2))


def monitorch(model, step):
    from monitorch import lens
    from monitorch.inspector import PyTorchInspector
    from monitorch.visualizer import AbstractVisualizer

    lenses = [lens.OutputActivation, lens.OutputNorm, lens.ParameterNorm]
    lenses += [lens.ParameterGradientGeometry, lens.OutputGradientGeometry]
    PyTorchInspector(lenses=[make() for make in lenses], module=model, visualizer=Mock(AbstractVisualizer))
    return step


def wandb(model, step):
    """The histograms that `wandb.watch` takes. They are then dropped, so no run is started and nothing is sent."""
    import wandb
    from wandb.integration.torch.wandb_torch import TorchHistory

    wandb.run = SimpleNamespace(_log=lambda *_, **__: None)
    history = TorchHistory()
    history.add_log_parameters_hook(model, log_freq=1)
    history.add_log_gradients_hook(model, log_freq=1)
    return step


def somatize(model, step):
    """Its audit of every layer that has weights, with the model as a graph's only node."""
    from somatize.torch import Audit

    node = SimpleNamespace(model=model, parameters=model.parameters)
    graph = SimpleNamespace(nodes=lambda: ["model"], implementation=lambda _: node)
    layers = [name for name, module in model.named_modules() if module._parameters]
    audit = Audit(inside=layers, most=len(layers)).watch(graph)
    return partial(step, before_update=partial(audit.observed, graph))


WATCHERS = {"Lightning's gradient norms": lightning, "monitorch": monitorch, "wandb": wandb, "somatize": somatize}
