"""Which steps are sampled: by their number alone, so that every rank agrees and a run can be repeated."""

DENSE_STEPS = 12
STEADY_GAP = 600
LONGEST_GAP = 5000


def next_sample(step: int) -> int:
    """The first 12 steps, then gaps of a quarter of the run so far, up to 600 or 1% of it.

    Each gap is lengthened by a hash of the step, so that samples fall on every phase of a short period.
    """
    if step < DENSE_STEPS:
        return step + 1
    gap = min(step // 4, max(STEADY_GAP, step // 100), LONGEST_GAP)
    return step + gap + (step * 2654435761 >> 13) % min(gap, 23)
