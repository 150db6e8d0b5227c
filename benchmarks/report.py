"""Write the tables and the chart of docs/benchmarks.md, and the README's headline, from the results files.

python -m benchmarks.report
"""

import argparse
import sys
from pathlib import Path

from benchmarks import results_file

ROOT = Path(__file__).parents[1]
CHART = "benchmarks.png"


def ratios(row):
    return {name: peer["ms"] / row["ms"] for name, peer in row["peers"].items()}


def strongest(row):
    """The fastest peer's name, and its time over ours."""
    return min(ratios(row).items(), key=lambda item: item[1])


def with_peers(rows):
    return [row for row in rows if row["peers"]]


def is_lost(row):
    return bool(row["peers"]) and round(strongest(row)[1], 2) < 1


def label(row):
    return row["work"] + ("" if row["precision"] == "float32" else f" ({row['precision']})")


def table(header, lines):
    return "\n".join(
        f"| {' | '.join(map(str, cells))} |" for cells in (header, ["---"] * len(header), *lines)
    )


def times_table(rows):
    lines = []
    for row in rows:
        share = f"{row['gigaflops'] / row['peak_gigaflops']:.0%}" if "gigaflops" in row else ""
        ours = [label(row), row["backend"], f"{row['ms']:g}", f"{row['peak_mb']:g}", share]
        peers = [
            [name, f"{peer['ms']:g}", f"{peer['peak_mb']:g}", f"{ratios(row)[name]:.2f}×"]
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
    parts.append(times_table(rows))
    lost = sorted(filter(is_lost, rows), key=lambda row: strongest(row)[1])
    if not lost:
        return "\n\n".join([*parts, "No peer was faster in any row."])
    lines = [[label(row), row["backend"], strongest(row)[0], f"{strongest(row)[1]:.2f}×"] for row in lost]
    return "\n\n".join(
        [*parts, "Where a peer is faster:", table(["Work", "Back end", "Peer", "Ratio"], lines)]
    )


def headline(title, run):
    """The rows that have a `headline`, which names the work in plain words, beside their first peer."""
    lines = []
    for row in with_peers(run["rows"]):
        if row["headline"]:
            peer, ratio = next(iter(ratios(row).items()))
            precision = "" if row["precision"] == "float32" else f" ({row['precision']})"
            lines.append([row["headline"] + precision, peer, f"**{ratio:.1f}×**"])
    lost = [strongest(row)[1] for row in run["rows"] if is_lost(row)]
    note = f"Measured on {title}. A peer is faster in {len(lost)} of "
    note += f"[all {len(run['rows'])} cases](docs/benchmarks.md)"
    note += f"; the worst ratio is {min(lost):.2f}×." if lost else "."
    return f"{table(['Work', 'Beside', 'Times as fast'], lines)}\n\n{note}"


def chart(runs):
    from matplotlib.figure import Figure  # this module is imported on machines without it

    runs = {title: run | {"rows": with_peers(run["rows"])} for title, run in runs.items()}
    heights = [len(run["rows"]) + 4 for run in runs.values()]
    figure = Figure(figsize=(11, 0.22 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(runs), squeeze=False, height_ratios=heights)[:, 0]
    found = [strongest(row)[1] for run in runs.values() for row in run["rows"]]
    low, high = min(*found, 1) / 1.3, max(*found, 1) * 1.3
    for axes, (title, run) in zip(panels, runs.items(), strict=True):
        rows, places = run["rows"], range(len(run["rows"]))
        colours = ["#d55e00" if is_lost(row) else "#0072b2" for row in rows]
        axes.barh(places, [strongest(row)[1] - 1 for row in rows], left=1, color=colours)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.5, -0.5), title=title)
        ticks = [2.0**power for power in range(-6, 10) if low <= 2.0**power <= high]
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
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
