"""The losses that a JAX script differentiates, and the facts that come of them."""

from dataclasses import dataclass, field

from curry_core.preflight.facts import Facts, State
from curry_core.preflight.passes import Pass
from curry_core.preflight.samples import digest
from curry_core.source import Location, user_stack
from curry_core.syntax import search
from curry_core.trace import Kind
from curry_jax.arrays import to_numpy
from curry_jax.history import History, Snapshot
from curry_jax.replay import Replayer
from curry_jax.tracer import Tracer


@dataclass(eq=False)
class Site:
    """One traced loss."""

    history: History
    tracer: Tracer
    replayer: Replayer
    parameters: dict
    closed_over: dict
    defined_at: Location | None
    gradient_ids: list[int] = field(default_factory=list)
    statistics: State | None = None
    passes: int = 0
    received: int = 0

    def add_pass(self, facts: Facts, seen: Snapshot, inputs: dict, fresh: bool) -> None:
        trace = self.tracer.trace(self.parameters, self.closed_over, self.defined_at)
        loss = trace.values[self.tracer.program.outputs[0]]
        run = Pass(trace.ops, loss, self.history.at, seen.loss, user_stack(), facts.steps, fresh_input=fresh)
        first = not self.passes
        probes = first and not any(other.loss_at == run.loss_at for other in facts.passes)
        self.replayer.fill_in(run, trace, inputs, facts, first=probes, influence=probes)
        self.passes += 1
        self.history.mean_loss = bool(loss.producer and loss.producer.name == "mean")
        facts.passes.append(run)
        norms = [op for op in run.needed if op.kind is Kind.BATCH_NORM and op.attrs["active"]]
        if norms:
            given = [
                value
                for other in run.ops
                if other.kind is Kind.BATCH_NORM
                for value in other.inputs
                if len(value.shape) == 1
            ]
            running = [
                inputs[slot] for value in given if not value.learns and (slot := trace.slots.get(value)) in inputs
            ]
            if running:
                self.statistics = self.statistics or State("statistics", self.history.at)
                self.statistics.given.append(digest(b"".join(to_numpy(array).tobytes() for array in running)))


def describe_training(facts: Facts, sites: list[Site], suspects_decay: bool) -> None:
    histories = [history for history in dict.fromkeys(site.history for site in sites) if 0 in history.snapshots]
    # Beside an optimizer, a gradient that none receives is a saliency map or an attack, not training.
    trained = [history for history in histories if history.updaters] or histories
    facts.passes = [
        run
        for run in facts.passes
        if not any(run.loss_at == h.at for h in histories) or any(run.loss_at == h.at for h in trained)
    ]
    for number, history in enumerate(trained):
        history.describe(suspects_decay)
        for parameter in history.parameters:
            parameter.model = str(number)
            parameter.in_collection = any(part.isdigit() for part in parameter.name.split("."))
        facts.parameters += history.parameters
        facts.optimizers += [updater.facts for updater in history.updaters.values()]
        facts.states += [updater.state for updater in history.updaters.values()]
        facts.replicas = facts.replicas or history.replicas()
    # Several losses may share one set of parameters, each training a part of it.
    learning = {(p.name, p.shape) for p in facts.parameters if p.nonzero_gradient}
    for history in trained:
        for parameter in history.parameters:
            parameter.nonzero_gradient |= (
                sum(len(h.parameters) == len(history.parameters) for h in trained) > 1
                and (parameter.name, parameter.shape) in learning
            )
    for replica in facts.replicas:
        replica.summed_at = next(search(r"psum\(.*grad"), None)
    facts.states += [site.statistics for site in sites if site.history in trained and site.statistics]
    facts.loaded |= (
        bool(trained)
        and next(
            search(r"\.restore\(|restore_checkpoint|from_pretrained|deserialise_leaves|from_bytes|pickle\.load"),
            None,
        )
        is not None
    )
