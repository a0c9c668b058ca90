# /// script
# requires-python = ">=3.14"
# dependencies = ["matplotlib"]
# ///
"""Plot the quality of every graph that saves images against its speed.

uv run benchmarks/plot_quality_speed.py SCORES SPEED OUTPUT

SCORES is the output of `scores.py`, and SPEED that of `speed.py steady`. docs/scores.md and docs/performance.md hold
the same tables. The extension of OUTPUT selects the format.
"""

import argparse
import re
import statistics
from itertools import groupby
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

REDS_COLUMNS = ("200_part1", "203_part1", "203_part2")
RATE_COLUMN = "CLI, local"
READOUTS_PER_IMAGE = 20
LABEL_POSITIONS = ((6, 0), "left"), ((0, -13), "center"), ((-4, 11), "left")  # for a point with 0, 1 or 2 neighbors
CAMERA_RATE = 20_000  # read-outs per second


def read_table(file, columns):
    """Return `columns` as numbers, by graph, from the first Markdown table in `file` that has them.

    A row may name several graphs. Rows with any other text in their first cell are skipped.
    """
    for is_table, lines in groupby(file.read_text().splitlines(), lambda line: line.startswith("|")):
        header, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
        if is_table and header[0] == "graph" and set(columns) <= set(header):
            return {
                name: [float(row[header.index(column)].replace(",", "")) for column in columns]
                for row in rows[1:]
                for name in row[0].replace("`", "").split(", ")
                if re.fullmatch(r"[\w-]+", name)
            }
    raise SystemExit(f"{file} has no table with the columns graph, {', '.join(columns)}")


def draw_plot(points):
    """Return the figure of `points`: images per second and PSNR in dB, by graph."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    labeled_psnrs = []
    for name, (rate, psnr) in sorted(points.items(), key=lambda item: -item[1][0]):
        axes.scatter(rate, psnr, color="tab:blue")
        neighbor_count = sum(abs(psnr - other) < 0.3 and other_rate < 3 * rate for other_rate, other in labeled_psnrs)
        offset, alignment = LABEL_POSITIONS[neighbor_count % len(LABEL_POSITIONS)]
        axes.annotate(name, (rate, psnr), offset, textcoords="offset points", ha=alignment, va="center")
        labeled_psnrs.append((rate, psnr))
    camera_rate = CAMERA_RATE / READOUTS_PER_IMAGE
    axes.axvline(camera_rate, color="gray", linestyle=":", label=f"real time at {CAMERA_RATE // 1000} kHz")
    axes.set(xscale="log", xlabel="images per second at 400x250", ylabel="mean PSNR on three REDS clips, in dB")
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument_name in ("scores", "speed", "output"):
        parser.add_argument(argument_name, type=Path)
    arguments = parser.parse_args()
    psnrs, rates = read_table(arguments.scores, REDS_COLUMNS), read_table(arguments.speed, [RATE_COLUMN])
    if missing_graphs := psnrs.keys() - rates.keys():
        raise SystemExit(f"{arguments.speed} has no rate for {', '.join(sorted(missing_graphs))}")
    mpl.rcParams["svg.hashsalt"] = "spikeline"  # stable element ids
    plot = draw_plot({name: (rates[name][0] / READOUTS_PER_IMAGE, statistics.mean(psnrs[name])) for name in psnrs})
    plot.savefig(arguments.output, dpi=150, metadata={"Date": None})
