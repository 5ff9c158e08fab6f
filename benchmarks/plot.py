"""Draw the first table of docs/performance.md as docs/performance.svg."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
ENGINES = 3  # The table's further columns are ratios.


def first_table(page):
    lines = next(part for part in page.split("\n\n") if part.startswith("|")).splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    speeds = {row[0]: [float(cell) for cell in row[1 : 1 + ENGINES]] for row in rows}
    return header[1 : 1 + ENGINES], speeds


def main():
    engines, speeds = first_table((DOCS / "performance.md").read_text())
    # Text stays text, and the same table gives the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "samplepool"})
    figure, panels = plt.subplots(1, len(speeds), figsize=(9, 2.2), sharey=True, layout="tight")
    colors = ["#1f6feb"] + ["#9aa4af"] * (ENGINES - 1)
    for panel, (workload, values) in zip(panels, speeds.items(), strict=True):
        panel.bar_label(panel.barh(engines, values, color=colors), padding=3)
        panel.set(title=workload, xlabel="output tokens a second", xticks=[])
        panel.margins(x=0.2)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
