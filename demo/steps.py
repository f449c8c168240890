"""The project's own strategies. Tables arrive as pandas DataFrames."""


def add_rebate(cafes, bands: dict[int, float]):
    """Add a rebate that works like tax bands: each rate applies to the spending from its threshold to the next."""
    starts = sorted(bands)
    ends = [*starts[1:], float("inf")]
    rebate = sum(
        (cafes["spent"].clip(start, end) - start) * bands[start] for start, end in zip(starts, ends, strict=True)
    )
    return cafes.assign(rebate=rebate.round(2))
