"""Run the protocol of the manifold paper on a cohort, and write its results and figures."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hil.recording.output_directory import ResultWriter
from hil.reports.figures.volume import TRUE_COLOUR, plot_contours_on_slices
from hil.reports.html import BLUE, GREY, ORANGE, RED, create_figure, write_page
from hil.studies.reproduction.common import (
    Reproduction,
    Samples,
    build_subject_overrides,
    compute_paired_p_value,
    draw_grouped_bars,
    save_reproduction,
)
from hil.studies.reproduction.manifold.claims import evaluate_manifold_claims
from hil.studies.reproduction.manifold.experiment import (
    DEFAULT,
    METHODS,
    PAPER,
    ManifoldTrial,
    run_trial,
)
from hil_scenarios.config.loader import load_scenario

METHOD_COLOURS = dict(zip(METHODS, (ORANGE, BLUE, "#8fc1ea", "#7b52ab", RED, GREY), strict=True))


def plot_scores_by_subject(samples: Samples, tick_labels: list[str]) -> Figure:
    """Plot the 2D Dice and centroid error in `samples`, with one of `tick_labels` per subject."""
    figure = create_figure(5.6)
    labels = {"dice_2d": "2D Dice", "centroid_2d_mm": "Centroid error, mm"}
    for panel, (measure, label) in zip(figure.subplots(2), labels.items(), strict=True):
        draw_grouped_bars(panel, samples[measure], tick_labels, METHOD_COLOURS)
        panel.set(ylabel=label, xlabel="Subject")
    return figure


def plot_embeddings(trial: ManifoldTrial) -> Figure:
    """Plot the aligned embedding of each image in `trial`, coloured by slice, for both methods."""
    figure = create_figure(6.4)
    for row, method in zip(figure.subplots(2, 3), (PAPER, DEFAULT), strict=True):
        states = np.vstack(trial.embeddings[method])
        slices = np.concatenate(
            [np.full(len(y), i) for i, y in enumerate(trial.embeddings[method])]
        )
        order = np.random.default_rng(0).permutation(len(states))  # so no slice hides the others
        target_z_mm = np.concatenate(trial.target_z_mm[method])
        for panel, values, label in zip(
            row,
            (states[:, 1], states[:, 2], target_z_mm),
            ("Dimension 2", "Dimension 3", "True target, foot to head, mm"),
            strict=True,
        ):
            dots = panel.scatter(states[order, 0], values[order], 5, slices[order], cmap="turbo")
            panel.set(xlabel="Dimension 1", ylabel=label)
        row[1].set_title(method.capitalize() if method == PAPER else method)
    figure.colorbar(dots, ax=figure.axes, label="Slice", shrink=0.6)
    return figure


def plot_example_contours(trial: ManifoldTrial) -> Figure:
    """Plot the true and forecast contours on the last scored frame of each slice in `trial`."""
    colours = {"truth": TRUE_COLOUR, DEFAULT: ORANGE, PAPER: "#4aa3ff", "none": "#dddddd"}
    frames, contours = zip(*(trial.examples[i] for i in sorted(trial.examples)), strict=True)
    return plot_contours_on_slices(
        [frame.image for frame in frames],
        [{name: (px[name], colour) for name, colour in colours.items()} for px in contours],
        [f"Slice {frame.slice}, at {frame.acquired_ns / 1e9:.1f} s" for frame in frames],
        frames[0].geometry.pixel_mm,
    )


SWITCHING_SUBJECT_INDEX = 5  # the paper's volunteer 6, who changes breathing pattern
LEARNING_S = 333


def reproduce_manifold(
    subject_count: int,
    duration_s: float,
    seed: int,
    out: str | Path | None,
    progress: Callable[[float], None],
) -> Reproduction:
    """Run `subject_count` phantoms for `duration_s` after learning; see `hil.reproduce`."""
    switching_index, trials = min(SWITCHING_SUBJECT_INDEX, subject_count - 1), []
    switch_events = [
        {"kind": "pattern-change", "at_s": LEARNING_S + fraction * duration_s, "to": pattern}
        for fraction, pattern in ((0.1, "belly"), (0.45, "chest"), (0.7, "belly"))
    ]
    for index in range(subject_count):
        overrides = build_subject_overrides(index, seed, duration_s) | {
            "learning.duration_s": LEARNING_S,
            "events": switch_events if index == switching_index else [],
        }
        trials.append(run_trial(load_scenario("multislice-mlc", overrides)))
        progress(len(trials) / subject_count)

    samples = collect_subject_means(trials)
    claims = evaluate_manifold_claims(samples, switching_index)
    writer = ResultWriter(
        out, "manifold", paper="manifold", seed=seed, subjects=subject_count, duration_s=duration_s
    )
    result = save_reproduction(writer, claims, samples, "subject")
    labels = [f"{i + 1}{' (switches)' * (i == switching_index)}" for i in range(subject_count)]
    write_page(
        result.folder / "report.html",
        "manifold.html",
        result=result,
        subjects=list(zip(labels, trials, strict=True)),
        samples=samples,
        compute_p_value=compute_paired_p_value,
        format_mean_and_sd=lambda values: f"{np.mean(values):.3f} ± {np.std(values):.3f}",
        switches_s=[event["at_s"] for event in switch_events],
        paper=PAPER,
        default=DEFAULT,
        scores_figure=plot_scores_by_subject(samples, labels),
        embeddings_figure=plot_embeddings(trials[0]),
        contours_figure=plot_example_contours(trials[0]),
    )
    return result


def collect_subject_means(trials: Sequence[ManifoldTrial]) -> Samples:
    """Return the mean over frames in each of `trials`, by measure and method."""
    return {
        measure: {m: np.array([np.mean(t.scores[measure][m]) for t in trials]) for m in methods}
        for measure, methods in trials[0].scores.items()
    }
