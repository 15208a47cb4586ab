"""Measure how long an emulator's beam stays on without valid input, under seeded random faults.

python benchmarks/faults.py [RUNS]
"""

# The tests load this file with `runpy.run_path`, so it cannot import common.py.

import sys

import numpy as np

import hil
from hil.recording.record import FrameStatus
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.links.base import LinkError
from hil_scenarios.config.components import FAULTS

LEARNING = {"duration_s": 4, "budget_ms": 200}
DEVICES = {
    "HIFU": {"kind": "serial-hifu"},
    "MLC with a beam-off delay of 10 ms": {"kind": "serial-mlc", "beam_off_delay_ms": 10},
    "MLC with a beam-off delay of 100 ms": {"kind": "serial-mlc"},
}
FAULT_OPTION_VALUES = {
    "duration_s": [0.05, 0.15, 0.3, 0.6, 2],
    "by_ms": [30, 150, 400],
    "how": ["noise", "spike", "blank", "nan"],
    "share": [0.002, 0.05, 1],
    "direction": ["to_device", "from_device", "both"],
}


def generate_faults(rng, has_leaves):
    """Yield one to three fault sections drawn from `rng`; `stuck-leaf` only if `has_leaves`."""
    kinds = [kind for kind in FAULTS.classes if has_leaves or kind != "stuck-leaf"]
    for kind in rng.choice(kinds, rng.integers(1, 4)).tolist():
        keys = FAULTS.load_classes(kind)[1].model_fields.keys() & FAULT_OPTION_VALUES.keys()
        options = {key: rng.choice(FAULT_OPTION_VALUES[key]).item() for key in sorted(keys)}
        yield {"kind": kind, "at_s": rng.uniform(5, 6), **options}


def run_with_faults(seed, device, faults=None):
    """Run `liver-hifu` on the `device` section with `faults`, by default random ones from `seed`.

    Return "completed" or "unplugged", and three times in ms: the longest beam-on time since a valid
    frame arrived, the longest since the device replied, and the total beam-on time.
    """
    faults = faults or list(generate_faults(np.random.default_rng(seed), "mlc" in device["kind"]))
    overrides = {"seed": seed, "duration_s": 3, "learning": LEARNING, "faults": faults}
    outcome = "completed"
    with hil.ClosedLoop("liver-hifu", overrides | {"device": device}) as loop:
        try:
            loop.run_until(np.inf)
        except LinkError:
            outcome = "unplugged"
    emulator, record = loop.connector.emulators["device"], loop.recorded_run.record
    clock = loop.connector.clock
    emulator.advance_to(clock.now_ns + SECOND)
    times_ns = np.arange(clock.epoch_ns, clock.epoch_ns + record.treatment_ns[1] + SECOND, MS)
    switch_times_ns = [
        event.time_ns for event in emulator.events if event.description.startswith("beam")
    ]
    is_beam_on = np.searchsorted(switch_times_ns, times_ns, "right") % 2 == 1
    assert not is_beam_on[-1], f"The beam is still on 1 s after the run with seed {seed}."
    beam_on_ns = times_ns[is_beam_on] - clock.epoch_ns
    valid_arrivals_ns = [
        frame.arrived_ns
        for frame in record.frames
        if frame.status in (FrameStatus.USED, FrameStatus.LEARNING)
    ]
    input_ages_ns = (
        beam_on_ns - input_ns[np.searchsorted(input_ns, beam_on_ns, "right") - 1]
        for input_ns in (np.sort(valid_arrivals_ns), record.device.time_ns)
    )
    return outcome, *(ages_ns.max(initial=0) / MS for ages_ns in input_ages_ns), is_beam_on.sum()


def main(run_count=1000):
    """Print the worst case of `run_count` HIFU runs, and of a quarter as many for each MLC."""
    print(
        "| Device | Runs | Runs aborted by an unplugged cable "
        "| After the last valid frame, ms | After the last reply, ms |\n|---|---|---|---|---|"
    )
    for index, (label, device) in enumerate(DEVICES.items()):
        first_seed = index * run_count
        seeds = range(first_seed, first_seed + (max(run_count // 4, 1) if index else run_count))
        outcomes, frame_ages_ms, reply_ages_ms, _ = zip(
            *(run_with_faults(seed, device) for seed in seeds), strict=True
        )
        cells = len(seeds), outcomes.count("unplugged"), max(frame_ages_ms), max(reply_ages_ms)
        print("| {} | {} | {} | {:.0f} | {:.0f} |".format(label, *cells), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
