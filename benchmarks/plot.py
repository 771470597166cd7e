"""Draws docs/quality.svg from the table of sizes in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
NUMBER = r" ([\d.]+) \|"
# llama.cpp's type, size and KL, then our size and KL.
ROW = re.compile(r"^\| (I?Q\d\w+) \|" + NUMBER * 4, re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS / "benchmarks.md").read_text("utf-8"))
    names, *columns = zip(*rows, strict=True)
    their_sizes, their_kls, sizes, kls = ([float(cell) for cell in column] for column in columns)
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        their_sizes, their_kls, "s-", color="grey", label="llama.cpp, with an importance matrix"
    )
    axes.plot(sizes, kls, "o-", label="mobe-export --max-size")
    for name, size, kl in zip(names, their_sizes, their_kls, strict=True):
        axes.annotate(name, (size, kl), (6, 3), textcoords="offset points", fontsize=8)
    axes.set(xlabel="size, MB", ylabel="KL from the original (lower is better)", yscale="log")
    axes.margins(0.1)
    axes.set_yticks([0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(DOCS / "quality.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
