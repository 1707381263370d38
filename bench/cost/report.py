"""The table, the targets and the plot. `results[contender][figure]` holds one value for each round."""

from statistics import median

from bench.cost.contenders import CONTENDERS
from bench.cost.load import WORKLOADS

DURABLE_PEERS = ("agno-durable", "aegra")
PEER_SERVERS = ("agno", *DURABLE_PEERS)
# What is compared, whose figure, against the least of whose, and the greatest ratio that meets the target.
TARGETS = [
    ("Embedded CPU, tools burst / bare loop", "tools-burst", "runyard", ["bare"], 1),
    ("Embedded CPU, tools paced / bare loop", "tools-paced", "runyard", ["bare"], 1),
    ("Cluster CPU, tools burst / cheapest durable peer server", "tools-burst", "runyard-cluster", DURABLE_PEERS, 0.17),
    ("Cluster CPU, tools paced / cheapest durable peer server", "tools-paced", "runyard-cluster", DURABLE_PEERS, 0.3),
    ("Embedded added first token / quickest peer server", "added first token", "runyard", PEER_SERVERS, 1),
    ("Cluster added first token / quickest peer server", "added first token", "runyard-cluster", PEER_SERVERS, 1),
    ("Traced CPU, tools burst / untraced", "tools-burst", "runyard-traced", ["runyard"], 1.25),
    ("Traced CPU, tools paced / untraced", "tools-paced", "runyard-traced", ["runyard"], 1.25),
    *(
        (f"Chat completions CPU, {workload.replace('-', ' ')}, {how} / gRPC", workload, name, [through_grpc], 1.3)
        for how, name, through_grpc in [
            ("streamed", "runyard-chat", "runyard"),
            ("not streamed", "runyard-chat-whole", "runyard-waited"),
        ]
        for workload in WORKLOADS
    ),
    ("Start to healthy / Agno", "start", "runyard", ["agno"], 1),
    ("Idle memory / Agno", "idle rss", "runyard", ["agno"], 1),
]
OTHER_FIGURES = {
    "added first token": ("Added first token, ms", 1),
    "start": ("Start to healthy, s", 1),
    "idle rss": ("Idle RSS, MiB", 0),
    "loaded rss": ("RSS after load, MiB", 0),
}


def table(heads, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows)) if rows else ""


def spread(values, digits):
    if not values:
        return "–"
    middle, low, high = (f"{value:.{digits}f}" for value in (median(values), min(values), max(values)))
    return middle if low == high else f"{middle} ({low}–{high})"


def figure_table(results, columns):
    rows = [
        [CONTENDERS[name][0], *(spread(figures.get(key), digits) for key, (_, digits) in columns.items())]
        for name, figures in results.items()
        if any(figures.get(key) for key in columns)
    ]
    return table(["", *(head for head, _ in columns.values())], rows)


def target_rows(results):
    """A ratio is taken within each round, and only where every contender that it names was run."""
    for title, figure, name, rivals, most in TARGETS:
        ours, *theirs = (results.get(contender, {}).get(figure) for contender in (name, *rivals))
        if ours and all(theirs):
            # Noise can put a rival's added time below zero, and a negative ratio must not pass as met.
            ratios = [own / max(min(others), 0.01) for own, *others in zip(ours, *theirs, strict=True)]
            yield [title, spread(ratios, 2), f"{most:g}", "met" if median(ratios) <= most else "**missed**"]


def markdown(results, workloads):
    if floor := results.get("bare", {}).get("first token"):
        for figures in results.values():
            figures["added first token"] = [own - bare for own, bare in zip(figures["first token"], floor, strict=True)]
    heads = {workload: workload.replace("-", ", ").capitalize() for workload in workloads}
    parts = [
        "CPU for each run in ms, stores included. Each figure is the median of the rounds, with their range.\n",
        figure_table(results, {workload: (head, 1) for workload, head in heads.items()}),
        figure_table(
            results, {f"{workload} stores": (f"{head}: the stores' part", 1) for workload, head in heads.items()}
        ),
        figure_table(results, OTHER_FIGURES),
        table(["Target", "Ratio", "At most", ""], list(target_rows(results))),
    ]
    return "\n".join(filter(None, parts))


def plot(results, workloads, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams |= {"svg.fonttype": "none", "font.size": 9, "font.family": "sans-serif"}
    columns = min(2, len(workloads))
    rows = -(-len(workloads) // columns)
    figure = Figure(figsize=(1.8 + 3.8 * columns, 0.7 + rows * (0.6 + 0.26 * len(results))), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat)
    labels = [CONTENDERS[name][0] for name in results]
    colours = ["#0b6e6e" if name.startswith("runyard") else "#7d8590" for name in results]
    for panel, workload in zip(panels, workloads, strict=False):
        rounds = [figures[workload] for figures in results.values()]
        stores = [median(figures.get(f"{workload} stores") or [0]) for figures in results.values()]
        own = [median(values) - store for values, store in zip(rounds, stores, strict=True)]
        panel.barh(labels, own, color=colours, height=0.65)
        panel.barh(labels, stores, left=own, color=colours, height=0.65, alpha=0.4)
        for place, values in enumerate(rounds):
            panel.plot([min(values), max(values)], [place, place], color="black", linewidth=0.8, marker="|", ms=4)
            text = f"{median(values):.0f}"
            panel.annotate(text, (max(values), place), (5, 0), textcoords="offset points", va="center")
        panel.set_title(workload.replace("-", ", ").capitalize(), loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(axis="y", length=0)
    for panel in panels[len(workloads) :]:
        panel.remove()
    panels[0].invert_yaxis()
    panels[0].set_xlim(0, 1.12 * max(max(figures[workload]) for figures in results.values() for workload in workloads))
    figure.supxlabel("CPU for each run, ms. Pale: PostgreSQL and Redis. Line: the range of the rounds.", fontsize=9)
    figure.savefig(path, metadata={"Date": None})
