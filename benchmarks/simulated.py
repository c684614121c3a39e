"""Records of any size, written by the real writer from made-up statistics."""

import numpy as np

from curry_core.health.schedule import next_sample
from curry_core.record.schema import COLUMNS, Layer, NonFinite, Sample
from curry_core.record.writer import Writer

_TYPICAL = {
    "weight_sq": 100,
    "gradient_sq": 1e-2,
    "block_sq": 10,
    "update_sq": 1e-5,
    "input_sq": 1e4,
    "quiet": 60,
    "saturated": np.nan,
}


def write_record(folder, layers, steps, ranks=1, failing_rank=None, prefix="blocks."):
    rng = np.random.default_rng(0)
    table = [Layer(f"{prefix}{i}", depth=i, activation="relu", hidden=True, channels=512) for i in range(layers)]
    for rank in range(ranks):
        writer, step = Writer(folder, rank, "simulated"), 1
        writer.write({"layers": table})
        while step <= steps:
            columns = {name: _TYPICAL.get(name, 8) * rng.uniform(0.9, 1.1, layers) for name in COLUMNS}
            columns |= {"rows": np.full(layers, 128.0), "input_count": np.full(layers, 1e4)}
            masks = {
                name: {i: 1 << int(bit) for i, bit in enumerate(rng.integers(512, size=layers))}
                for name in ("silent", "unheard")
            }
            writer.write_sample(Sample(step, 5 / step**0.2, 6 / step**0.2, columns, masks))
            step = next_sample(step)
        if rank == failing_rank:
            writer.write({"non_finite": NonFinite(steps, "NaN", "the loss")})
        writer.close()
