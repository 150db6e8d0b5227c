"""Write the tables and the chart of docs/benchmarks.md, and the README's headline, from the results files.

python -m benchmarks.report
"""

import argparse
import sys
from pathlib import Path

from benchmarks import results_file

ROOT = Path(__file__).parents[1]
CHART = "benchmarks.png"
FAMILIES = {  # in the order in which they are shown, each with the files of its benchmarks
    "Matrix states, maxima and attention": ["test_matrix_states"],
    "Cells": ["test_cells", "test_public_cells"],
    "Filters and returns": ["test_filters"],
    "LSTM": ["test_lstm"],
    "Streams, and short or changing calls": ["test_everyday", "test_changing"],
    "Embeddings, losses and optimizers": ["test_embedding", "test_cross_entropy", "test_rnnt", "test_optim"],
    "Limits on gradients": ["test_gradient_limits"],
    "A training step of each recipe": ["test_recipes"],
}


def ratios(row):
    return {name: peer["ms"] / row["ms"] for name, peer in row["peers"].items()}


def strongest(row):
    """The fastest peer's name, and its time over ours."""
    return min(ratios(row).items(), key=lambda item: item[1])


def with_peers(rows):
    return [row for row in rows if row["peers"]]


def is_lost(row):
    return bool(row["peers"]) and round(strongest(row)[1], 2) < 1


def megabytes(side):
    return "" if side["peak_mb"] is None else f"{side['peak_mb']:g}"


def label(row):
    return row["work"] + ("" if row["precision"] == "float32" else f" ({row['precision']})")


def by_family(rows):
    families = {name: [row for row in rows if row["file"] in files] for name, files in FAMILIES.items()}
    assert sum(map(len, families.values())) == len(rows), "a file of benchmarks is missing from FAMILIES"
    return {name: members for name, members in families.items() if members}


def table(header, lines):
    return "\n".join(
        f"| {' | '.join(map(str, cells))} |" for cells in (header, ["---"] * len(header), *lines)
    )


def times_table(rows):
    lines = []
    for row in rows:
        share = f"{row['gigaflops'] / row['peak_gigaflops']:.0%}" if "gigaflops" in row else ""
        ours = [label(row), row["backend"], f"{row['ms']:g}", megabytes(row), share]
        peers = [
            [name, f"{peer['ms']:g}", megabytes(peer), f"{ratios(row)[name]:.2f}×"]
            for name, peer in row["peers"].items()
        ]
        peers += [[name, "", "", "not timed"] for name in row.get("failed_peers", ())]
        for peer in peers:
            lines.append(ours + peer)
            ours = [""] * len(ours)
    return table(["Work", "Back end", "ms", "MB", "Of peak", "Peer", "ms", "MB", "Ratio"], lines)


def section(title, run):
    rows = run["rows"]
    notes = [", ".join(f"{name} {version}" for name, version in run["versions"].items()) + "."]
    if peaks := {row["precision"]: row["peak_gigaflops"] for row in rows if "gigaflops" in row}:
        notes.append(f"Measured peak: {', '.join(f'{x:,} GFLOP/s in {kind}' for kind, x in peaks.items())}.")
    notes += results_file.notes(run)
    notes += [f"In {label(row)}: {text}" for row in rows for text in row.get("warnings", ())]
    parts = [f"## {title}", "\n".join(notes)]
    if not rows:
        return "\n\n".join(parts)
    parts += [f"### {name}\n\n{times_table(members)}" for name, members in by_family(rows).items()]
    lost = sorted(filter(is_lost, rows), key=lambda row: strongest(row)[1])
    if not lost:
        return "\n\n".join([*parts, "No peer was faster in any row."])
    lines = [[label(row), row["backend"], strongest(row)[0], f"{strongest(row)[1]:.2f}×"] for row in lost]
    return "\n\n".join(
        [*parts, "### Where a peer is faster", table(["Work", "Back end", "Peer", "Ratio"], lines)]
    )


def headline(title, run):
    """The rows that are marked `headline`, beside their first peer, and then the worst row of all."""
    rows = with_peers(run["rows"])
    shown = [(row, *next(iter(ratios(row).items()))) for row in rows if row["headline"]]
    worst = min(rows, key=lambda row: strongest(row)[1])
    shown = sorted([*shown, (worst, *strongest(worst))], key=lambda each: -each[2])
    lines = {(label(row), peer, f"**{ratio:.1f}×**"): None for row, peer, ratio in shown}
    note = (
        f"Measured on {title}, forward and backward unless stated. T is steps, B rows and H cells. The last "
    )
    note += f"row is the worst of [all {len(rows)} cases](docs/benchmarks.md), "
    note += f"and a peer is faster in {sum(map(is_lost, rows))}."
    return f"{table(['Work', 'Beside', 'Times as fast'], lines)}\n\n{note}"


def chart(runs):
    """A panel for each family of each run, with its best ratio at the top."""
    from matplotlib.figure import Figure  # this module is imported on machines without it

    families = {
        f"{name}: {title}" if len(runs) > 1 else name: sorted(rows, key=lambda row: -strongest(row)[1])
        for title, run in runs.items()
        for name, rows in by_family(with_peers(run["rows"])).items()
    }
    heights = [len(rows) for rows in families.values()]
    figure = Figure(figsize=(12, 0.19 * sum(heights) + 0.55 * len(heights)), layout="constrained")
    panels = figure.subplots(len(families), squeeze=False, height_ratios=heights)[:, 0]
    found = [strongest(row)[1] for rows in families.values() for row in rows]
    low, high = min(*found, 1) / 1.3, max(*found, 1) * 1.3
    for axes, (title, rows) in zip(panels, families.items(), strict=True):
        places, colours = range(len(rows)), ["#d55e00" if is_lost(row) else "#0072b2" for row in rows]
        axes.barh(places, [strongest(row)[1] - 1 for row in rows], left=1, color=colours)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(title, fontsize=10, fontweight="bold")
        ticks = [2.0**power for power in range(-6, 10) if low <= 2.0**power <= high]
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks], fontsize=8)
        axes.set_yticks(places, [label(row) for row in rows], fontsize=8)
        peers = [f"{ratio:.2f}× {name}" for name, ratio in map(strongest, rows)]
        axes.secondary_yaxis("right").set_yticks(places, peers, fontsize=8)
        axes.minorticks_off()
    panels[-1].set_xlabel("the fastest peer's time over ours")
    return figure


def with_block(path, name, block):
    """The file's text, with `block` between its two markers of that name."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = path.read_text(encoding="utf-8").partition(opening)
    _, closed, after = rest.partition(closing)
    if not closed:
        sys.exit(f"{path} needs the markers {opening} and {closing}")
    return f"{before}{opening}\n{block}\n{closing}{after}"


def write(results, root):
    everything = results_file.load(results)
    runs = {title: run for title, run in everything.items() if with_peers(run["rows"])}
    if not runs:
        sys.exit(f"{results} holds no results: run python -m benchmarks.record")
    sections = [
        f"![Each case's ratio to its fastest peer]({CHART})",
        *(section(title, run) for title, run in everything.items() if title in runs or "sweep" in run),
    ]
    headlines = [headline(title, run) for title, run in runs.items() if "held to" not in title]
    blocks = (root / "docs/benchmarks.md", "results", sections), (root / "README.md", "headline", headlines)
    texts = {path: with_block(path, name, "\n\n".join(parts)) for path, name, parts in blocks}
    chart(runs).savefig(root / "docs" / CHART, dpi=90)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results", metavar="FOLDER")
    write(parser.parse_args().results, ROOT)
