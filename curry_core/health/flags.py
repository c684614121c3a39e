"""The sixteen words that curry has for a sick run."""

from enum import Enum


class Flag(Enum):
    """`name` is what records keep and people grep for. `family` groups flags; `about` says what to do."""

    NAN = "numeric", "Find the first step named, and guard the log, root or division that runs there."
    INF = "numeric", "Find the first step named, and bound the value that overflows or is the log of zero."
    VANISHING = "signal", "Add residual connections or normalisation, or use an activation that doesn't squash."
    EXPLODING = "signal", "Lower the learning rate, or clip the gradients."
    MISSING_NORMALISATION = "signal", "Normalise before this layer, or initialise the layers before it smaller."
    DEAD = "activation", "Check this layer's bias and the learning rate, or use a leaky activation."
    SATURATED = "activation", "Scale down this layer's inputs or its initial weights."
    STALLED = "step", "Raise the learning rate, and check that it isn't applied twice."
    OVERSTEPPING = "step", "Lower the learning rate."
    DEAD_CHANNELS = "capacity", "Check the initialisation and the learning rate, or make the layer narrower."
    IGNORED_CHANNELS = "capacity", "Check that the next layer reads all of this layer's output."
    LEAKAGE = "capacity", "Keep the two groups' inputs apart, or penalise their similarity."
    NARROWING = "capacity", "If the loss has stopped falling too, lower the learning rate or vary the data more."
    LOSING_PLASTICITY = "capacity", "Add weight decay or normalisation, or reinitialise the quiet units."
    IGNORED_INPUT = "data", "Check that this input is wired in, scaled and aligned with its labels."
    SOLE_RELIANCE = "data", "Check that this input doesn't leak the label, or drop it at random in training."

    def __init__(self, family: str, about: str) -> None:
        self.family, self.about = family, about

    def __str__(self) -> str:
        return self.name
