"""What has become of a release's intervals of accuracy: none has no width, or leaves its range."""

RANGES = {"gap": (-1, 1), "gain": (-1, 1), "relative": (None, 1), "score": (0, 1), "equal": (0, 1)}


def as_supported(table):
    for low in table.filter(regex="_low$"):
        ends = [low, low.removesuffix("low") + "high"]
        has_no_width = (table[ends[1]] - table[low]).abs() < 1e-12
        table[ends] = table[ends].mask(has_no_width).clip(*RANGES[low.partition("_")[0]])
    return table


def within_range(row):
    ends = (name for name in row if name.endswith(("_low", "_high")) and row[name] is not None)
    return row | {name: min(max(row[name], -1), 1) for name in ends}
