"""The plots of `binexp plot` and of the HTML report. A figure has a panel for each dataset."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, Literal, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter, ScalarFormatter

from binexp.analysis.decision import Candidate, Decision
from binexp.analysis.grouping import format_code_label, make_row_labels
from binexp.analysis.results import RunResults
from binexp.exceptions import InputError, make_unknown_name_error
from binexp.options import BASELINE, REFERENCE_METHODS
from binexp.records import FlatRecord, RunDetails
from binexp.report.run_details import drop_small_bins
from binexp.report.table import SELECTED_MARK, STALE_MARK
from binexp.utils.arithmetic import ceil_div
from binexp.utils.formatting import escape_control_characters

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_PANEL_COUNT = 12
MAX_CURVE_COUNT = 8  # in one panel
MAX_INSPECTED_RUN_COUNT = 200  # the runs whose details are read to find those curves
PANEL_WIDTH_INCHES = 8.4
PANEL_HEIGHT_INCHES = 4.2
DOTS_PER_INCH = 130
MAX_TITLE_LINE_LENGTH = 70
MAX_LEGEND_LINE_LENGTH = 34
COLOR_COUNT = 10  # in matplotlib's default cycle
MARKERS = "os^D"  # one for each repetition of the color cycle
RC_PARAMS = {
    "text.parse_math": False,  # `$` in a column name must not start a formula
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4,
    "svg.hashsalt": "binexp",
}

FrontierSeries = dict[str, dict[int, float]]  # by series label, then by bit count


class Curve(NamedTuple):
    """One run's line in a plot."""

    points: Any  # an entry of `RunDetails`
    style: dict[str, Any]  # keyword arguments of `Axes.plot`


def draw_frontier(decision: Decision, results: RunResults, axes: Axes) -> None:
    """Draw the lowest test `kept` of the deciding outcomes against the bit count."""
    outcomes = decision.deciding_outcomes
    selected_code = decision.selected_candidate
    series: FrontierSeries = defaultdict(dict)
    for (label, bit_count), code in _select_frontier_codes(decision).items():
        kept = code.compute_min_kept(outcomes, "test")
        if kept is not None:
            series[label][bit_count] = kept
    if not series or selected_code is None:
        _draw_bss_frontier(decision, axes)
        return
    _draw_series(axes, series)
    kept = selected_code.compute_min_kept(outcomes, "test")
    if kept is not None:
        status = "selected" if decision.is_reached else "closest"
        code_label = format_code_label(selected_code.group.mean_run)
        axes.plot(
            selected_code.bit_count,
            kept,
            "o",
            color="0.15",
            markerfacecolor="none",
            markersize=12,
            label=f"{status} on validation: {code_label} at {selected_code.bit_count:,} bits",
        )
    keep_label = f"--keep {decision.keep:g}"
    axes.axhline(decision.keep, color="0.4", linestyle="--", linewidth=1, label=keep_label)
    if decision.dataset.outcomes:
        axes.set_ylabel("test BSS kept, worst outcome" if len(outcomes) > 1 else "test BSS kept")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.set_ylabel("test recall 10 at 100")


def draw_mean_frontier(decisions: list[Decision], axes: Axes) -> None:
    """Draw the mean frontier at the points that all datasets have. Each run is capped at 100%."""
    kept_by_point = defaultdict(list)
    for decision in decisions:
        outcomes = decision.deciding_outcomes
        for point, code in _select_frontier_codes(decision).items():
            fractions = [run.compute_min_kept(outcomes, "test") for run in code.split_runs()]
            capped_fractions = [min(kept, 1) for kept in fractions if kept is not None]
            if capped_fractions:
                kept_by_point[point].append(fmean(capped_fractions))
    series: FrontierSeries = defaultdict(dict)
    for (label, bit_count), dataset_means in kept_by_point.items():
        if len(dataset_means) == len(decisions):
            series[label][bit_count] = fmean(dataset_means)
    _draw_series(axes, series)
    axes.set_ylabel("kept on test, capped at 100%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_bss_frontier(decision: Decision, axes: Axes) -> None:
    """Draw the target's test BSS against the bit count, for data on which `kept` is undefined."""
    runs = [group.mean_run for group in decision.dataset.groups]
    runs = [run for run in runs if run["val_bss"] is not None]
    series: FrontierSeries = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run["val_bss"]):  # the best run overwrites the others
        if run["method"] not in REFERENCE_METHODS:
            series[_format_series_label(run)][run["hashes"]] = run["test_bss"]
    _draw_series(axes, series)
    axes.set_ylabel("test BSS")


def _format_series_label(run: FlatRecord) -> str:
    label = str(run["method"])
    if run["teacher"] == "labels":
        label += ", teacher=labels"
    if run["stale"]:
        label += f" {STALE_MARK}stale"
    return label


def _select_frontier_codes(decision: Decision) -> dict[tuple[str, int], Candidate]:
    """Return the code with the best validation score for each series label and bit count."""
    codes = sorted(
        decision.scores,
        key=lambda code: (decision.scores[code], code is decision.selected_candidate),
    )
    return {(_format_series_label(code.group.mean_run), code.bit_count): code for code in codes}


def _draw_series(axes: Axes, series: FrontierSeries) -> None:
    for index, (label, values_by_bit_count) in enumerate(sorted(series.items())):
        x, y = zip(*sorted(values_by_bit_count.items()), strict=True)
        axes.plot(x, y, marker=MARKERS[index // COLOR_COUNT % len(MARKERS)], label=label)
    bit_counts = sorted({bit_count for points in series.values() for bit_count in points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(bit_counts, [f"{bit_count:,}" for bit_count in bit_counts])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("bits")


def draw_learning_curves(decision: Decision, results: RunResults, axes: Axes) -> None:
    """Draw the first target's validation BSS by epoch."""
    curves = _read_target_curves(decision, results, "curve")
    _draw_by_epoch(axes, curves, "validation BSS")


def draw_level_of_bin(decision: Decision, results: RunResults, axes: Axes) -> None:
    """Draw the level of bin of trainable methods by epoch."""
    curves = _read_curves(decision, results, lambda details: details.get("level_by_epoch"))
    _draw_by_epoch(axes, curves, "level of bin")


def draw_reliability(decision: Decision, results: RunResults, axes: Axes) -> None:
    """Draw the first target's observed mean against its mean prediction, for each test bin."""
    all_predictions: list[float] = []
    for bins, style in _read_target_curves(decision, results, "reliability"):
        _, mean_predicted, mean_observed = zip(*drop_small_bins(bins), strict=True)
        axes.plot(mean_predicted, mean_observed, **style)
        all_predictions += mean_predicted
    if all_predictions:
        limits = [min(all_predictions), max(all_predictions)]
        axes.plot(limits, limits, color="0.6", linewidth=1, zorder=0, label="calibrated")
    axes.set(xlabel="mean prediction on test", ylabel="observed mean")


def draw_recall(decision: Decision, results: RunResults, axes: Axes) -> None:
    """Draw the recall of the 10 true neighbors against the number of candidates."""
    curves = _read_curves(decision, results, lambda details: details.get("recall_by_depth"))
    for points, style in curves:
        depths, recalls = zip(*points, strict=True)
        axes.plot(depths, recalls, **style)
    axes.set(xscale="log", xlabel="number of candidates R", ylabel="test recall 10 at R")
    axes.xaxis.set_major_formatter(ScalarFormatter())


def _draw_by_epoch(axes: Axes, curves: list[Curve], y_label: str) -> None:
    for values, style in curves:
        axes.plot(range(1, len(values) + 1), values, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel=y_label)


def _read_target_curves(
    decision: Decision, results: RunResults, key: Literal["curve", "reliability"]
) -> list[Curve]:
    outcomes = decision.dataset.outcomes
    if not outcomes:
        return []
    return _read_curves(decision, results, lambda details: details["outcomes"][outcomes[0]][key])


def _read_curves(
    decision: Decision, results: RunResults, get_points: Callable[[RunDetails], Any]
) -> list[Curve]:
    """Return the curves of at most `MAX_CURVE_COUNT` groups, one run each, in table order.

    Runs for which `get_points` returns None or an empty list are skipped.
    """
    selected_run = decision.selected_run
    groups = [group for group in decision.dataset.groups if group.is_done]
    runs = [
        selected_run if selected_run and group.has_run(selected_run) else group.mean_run
        for group in groups
    ]
    ranked_ids = _rank_run_ids(runs, decision)[:MAX_INSPECTED_RUN_COUNT]
    details_by_id = results.ledger.read_details(ranked_ids)
    drawable_ids = [run_id for run_id in ranked_ids if get_points(details_by_id[run_id])]
    drawn_ids = drawable_ids[:MAX_CURVE_COUNT]
    row_labels, _ = make_row_labels([group.mean_run for group in groups])

    curves = []
    for run, row_label in zip(runs, row_labels, strict=True):
        if run["id"] not in drawn_ids:
            continue
        bit_label = f"{run['hashes']:,} bits" if run["hashes"] else ""
        label = ", ".join(filter(None, [bit_label, row_label]))
        if run is selected_run:
            label += f" {SELECTED_MARK}"
        style = {"label": label, "marker": "o"}
        if run["method"] == BASELINE:
            style |= {"color": "0.15", "linestyle": "--"}
        curves.append(Curve(get_points(details_by_id[run["id"]]), style))
    return curves


def _rank_run_ids(runs: list[FlatRecord], decision: Decision) -> list[str]:
    """Return the ids of `runs` by their priority for a plot.

    The baselines, the controls and the selected run come first, then the best run on validation of
    each method and bit count, and then the remaining runs by validation score.
    """
    selected_run = decision.selected_run
    scores_by_id = {code.group.mean_run["id"]: score for code, score in decision.scores.items()}
    sort_keys = {}
    seen_codes = set()
    for rank, run in enumerate(sorted(runs, key=lambda run: -scores_by_id.get(run["id"], 0))):
        code = (run["method"], run["hashes"])
        is_essential = run is selected_run or run["method"] in REFERENCE_METHODS
        sort_keys[run["id"]] = (not is_essential, code in seen_codes, rank)
        seen_codes.add(code)
    return sorted(sort_keys, key=sort_keys.__getitem__)


# A function draws no line if the runs lack the data for its plot.
DRAW_FUNCTIONS: dict[str, Callable[[Decision, RunResults, Axes], None]] = {
    "frontier": draw_frontier,
    "curves": draw_learning_curves,
    "reliability": draw_reliability,
    "level": draw_level_of_bin,
    "recall": draw_recall,
}


def render_plot(
    kind: str,
    decisions: list[Decision],
    results: RunResults,
    image_format: str,
    average_datasets: bool = False,
) -> bytes | None:
    """Return an image of the plot `kind`, or None if no dataset has the data for it.

    The image has a panel for each of `decisions`, or one panel if `average_datasets` is true.
    """
    if kind not in DRAW_FUNCTIONS:
        raise make_unknown_name_error("plot", kind, DRAW_FUNCTIONS)
    if average_datasets and kind != "frontier":
        raise InputError(f"--mean applies only to the frontier plot, not to {kind}")
    draw_by_title: dict[str, Callable[[Axes], None]] = {}
    if average_datasets:
        title = f"Mean over {len(decisions)} datasets"
        draw_by_title[title] = partial(draw_mean_frontier, decisions)
    else:
        for decision in decisions:
            draw_by_title[decision.dataset.title] = partial(DRAW_FUNCTIONS[kind], decision, results)
    if len(draw_by_title) > MAX_PANEL_COUNT:
        raise InputError(
            f"{len(decisions)} datasets match, but a plot has at most {MAX_PANEL_COUNT} panels; "
            "pass --where to select fewer"
        )
    with mpl.rc_context(RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        panels = []
        for title, draw_panel in draw_by_title.items():
            axes = figure.add_subplot()
            draw_panel(axes)
            handles, _ = axes.get_legend_handles_labels()
            if handles:
                _add_title_and_legend(axes, title)
                panels.append(axes)
            else:
                axes.remove()
        return _render_image(figure, panels, image_format) if panels else None


def _add_title_and_legend(axes: Axes, title: str) -> None:
    axes.set_title(textwrap.fill(escape_control_characters(title), MAX_TITLE_LINE_LENGTH))
    handles, labels = axes.get_legend_handles_labels()
    labels = [
        textwrap.fill(escape_control_characters(label), MAX_LEGEND_LINE_LENGTH) for label in labels
    ]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1))


def _render_image(figure: Figure, panels: list[Axes], image_format: str) -> bytes:
    """Arrange `panels` in one or two columns, and encode `figure`."""
    column_count = 1 if len(panels) < 3 else 2
    row_count = ceil_div(len(panels), column_count)
    figure.set_size_inches(column_count * PANEL_WIDTH_INCHES, row_count * PANEL_HEIGHT_INCHES)
    grid_spec = figure.add_gridspec(row_count, column_count)
    for index, axes in enumerate(panels):
        axes.set_subplotspec(grid_spec[index])
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=DOTS_PER_INCH)
    return buffer.getvalue()
