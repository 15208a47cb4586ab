"""The serial drivers against in-memory emulators, whose true state is known."""

from functools import partial

import numpy as np
import pytest

from hil.cli.app import main
from hil_drivers.core.clock import MS, SECOND, US
from hil_drivers.core.errors import InputError
from hil_drivers.devices.hifu import HifuCommand
from hil_drivers.devices.mlc import MlcCommand
from hil_drivers.devices.serial_protocol.device_clock import RemoteClockEstimator
from hil_drivers.devices.serial_protocol.drivers import SerialHifuDriver, SerialMlcDriver
from hil_drivers.links.base import LinkError
from hil_drivers.links.simulated import ByteFault
from hil_simulators.devices.mlc_options import MlcMachineOptions
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators import firmware
from hil_simulators.emulators.devices import HifuEmulator, MlcEmulator
from hil_simulators.emulators.firmware import EmulatedBoard
from hil_simulators.emulators.process import EmulatorProcess

make_hifu_driver = partial(SerialHifuDriver, centre_mm=np.zeros(3))
SONICATE = HifuCommand(np.ones(3), True, 50)
make_hifu_emulator = partial(HifuEmulator, Transducer.Options())
make_agility_emulator = partial(MlcEmulator, MlcMachineOptions(preset="agility"))


def make_mlc_command(half_mm=5.0, on=True, rate=10.0, stop=np.inf, pairs=80):
    leaves_mm = np.outer([-half_mm, half_mm], np.ones(pairs))
    return MlcCommand(leaves_mm, np.zeros((2, 2)), on, rate, stop)


for_hifu_and_mlc = pytest.mark.parametrize(
    ("make_emulator", "make_driver", "command"),
    [
        (make_hifu_emulator, make_hifu_driver, SONICATE),
        (make_agility_emulator, SerialMlcDriver, make_mlc_command()),
    ],
    ids=["hifu", "mlc"],
)


def get_event_times_ns(event_name, device):
    return [event.time_ns for event in device.events if event.description == event_name]


@pytest.mark.parametrize("drift_ppm", [-5000, 0, 5000])
def test_readback_times_are_accurate_across_clock_drift_and_wrap(connect_in_memory, drift_ppm):
    true_states = []
    harness = connect_in_memory(
        make_hifu_emulator(EmulatedBoard(2**32 - 3_000_000, drift_ppm), true_states.append),
        make_hifu_driver,
        115_200,
    )
    states = [state for state in harness.run_for_ms(15_000, SONICATE) if state.beam_on]
    true_ns = [state.time_ns for state in true_states if state.beam_on]
    errors_ns = [state.time_ns - time_ns for state, time_ns in zip(states, true_ns, strict=False)]
    assert np.abs(errors_ns).max() < 20 * US
    assert abs(harness.compute_median_lateness_ns(states)) < 20 * US


def test_device_clock_is_robust_to_jitter_and_stalls():
    random, clock, errors_ns = np.random.default_rng(0), RemoteClockEstimator(0, 0), []
    for device_ns in range(0, 20 * SECOND, 10 * MS):
        host_ns = 7 * MS + round(device_ns * 1.003)
        out_ns, back_ns = MS + random.exponential(MS, 2) + 50 * MS * (random.random(2) < 0.05)
        clock.add_lower_bound(device_ns, host_ns - int(out_ns))
        clock.add_upper_bound(device_ns, host_ns + int(back_ns))
        errors_ns.append(clock.to_host(device_ns) - host_ns)
    assert np.abs(errors_ns[200:]).max() < 0.3 * MS
    assert (clock.drift, clock.latency_ns) == pytest.approx((0.003, MS), rel=0.05)


def test_sequence_numbers_continue_after_wrap(connect_in_memory):
    harness = connect_in_memory(make_hifu_emulator(), make_hifu_driver)
    harness.driver._sequence, harness.expected_ns = 65_529, [0] * 65_530
    harness.driver.session._message_number = 65_520
    harness.driver.session._unacknowledged.clear()
    sequences = [state.sequence for state in harness.run_for_ms(500, SONICATE) if state.beam_on]
    assert sequences == list(range(65_530, 65_530 + len(sequences)))
    assert (len(sequences) > 40, harness.driver.ready) == (True, True)


def test_idle_hifu_keeps_reporting(connect_in_memory):
    harness = connect_in_memory(make_hifu_emulator(), make_hifu_driver)
    assert np.diff([state.time_ns for state in harness.run_for_ms(3000)]).max() < 20.1 * MS
    assert harness.driver.ready


def test_non_finite_focus_turns_beam_off(connect_in_memory):
    harness = connect_in_memory(make_hifu_emulator(), make_hifu_driver)
    assert harness.run_for_ms(100, SONICATE)[-1].beam_on
    assert not harness.run_for_ms(50, HifuCommand(np.full(3, np.nan), True))[-1].beam_on


@pytest.mark.parametrize(("preset", "pairs"), [("agility", 80), ("millennium-120", 60)])
def test_interpolated_leaves_and_mu_match_device(connect_in_memory, preset, pairs):
    true_states = []
    harness = connect_in_memory(
        MlcEmulator(MlcMachineOptions(preset=preset), on_state=true_states.append), SerialMlcDriver
    )
    states = harness.run_for_ms(
        3000,
        lambda n: make_mlc_command(9 + 8 * np.sin(n / 30), n % 70 < 50, 5 + n % 3, pairs=pairs),
    )
    grid_ns = np.arange(0, states[-1].time_ns, MS)

    def resample_values(states, get_value):
        return np.interp(grid_ns, [s.time_ns for s in states], [get_value(s) for s in states])

    for get_value, tolerance in [
        (lambda s: s.leaves_mm[1, 7], 0.03),
        (lambda s: s.delivered_mu, 2e-4),
    ]:
        assert resample_values(states, get_value) == pytest.approx(
            resample_values(true_states, get_value), abs=tolerance
        )
    assert abs(harness.compute_median_lateness_ns([s for s in states if s.sequence >= 0])) < 50 * US


def test_busy_link_sends_newest_command_and_beam_off_immediately(connect_in_memory):
    harness = connect_in_memory(device := make_agility_emulator(), SerialMlcDriver)
    harness.tick_ns = MS
    state = harness.run_for_ms(2000, make_mlc_command())[-1]
    assert len(harness.expected_ns) - state.sequence < 120
    assert harness.driver.session.wire_idle_ns - harness.now_ns < 8 * MS
    harness.run_tick(make_mlc_command(on=False))
    sent_ns = harness.now_ns
    harness.run_for_ms(300, make_mlc_command())
    [off_ns] = get_event_times_ns("beam off", device)
    assert -0.1 * MS < off_ns - sent_ns - harness.driver.beam_off_delay_ns < 7.6 * MS


def test_pending_command_is_sent_when_link_becomes_idle(connect_in_memory):
    harness = connect_in_memory(make_agility_emulator(), SerialMlcDriver)
    last = [
        harness.driver.send(harness.now_ns + 20 * MS, make_mlc_command(mm)) for mm in (1, 2, 3)
    ][-1]
    harness.now_ns += 20 * MS
    state = harness.run_for_ms(500)[-1]
    assert (state.sequence, state.leaves_mm[1, 0]) == (last, 3)


@pytest.mark.parametrize(
    ("make_emulator", "make_driver", "options", "message"),
    [
        (make_agility_emulator, SerialMlcDriver, {"baud": 115_200}, "need 391111. Use 460800 baud"),
        (make_hifu_emulator, make_hifu_driver, {"baud": 9600}, "Use 115200 baud"),
        (make_hifu_emulator, SerialMlcDriver, {}, "of kind HIFU, not MLC"),
        (make_hifu_emulator, make_hifu_driver, {"tick_ns": 200 * MS}, "tick under 119 ms"),
        (
            make_hifu_emulator,
            make_hifu_driver,
            {"faults": [ByteFault("corrupt", -SECOND, probability=1)]},
            "No handshake from the emulator. Its input is garbled",
        ),
        (
            partial(MlcEmulator, MlcMachineOptions(retraction_mm=400)),
            SerialMlcDriver,
            {},
            "at most 327.67 mm",
        ),
    ],
)
def test_connect_rejects_incompatible_device(
    connect_in_memory, make_emulator, make_driver, options, message
):
    with pytest.raises(InputError, match=message):
        connect_in_memory(make_emulator(), make_driver, **options)


def test_connect_rejects_other_protocol_version(connect_in_memory, monkeypatch):
    monkeypatch.setattr(firmware, "PROTOCOL_VERSION", 2)
    with pytest.raises(InputError, match="uses version 2"):
        connect_in_memory(make_hifu_emulator(), make_hifu_driver)


@for_hifu_and_mlc
@pytest.mark.parametrize("direction", ["to_device", "from_device", "both"])
@pytest.mark.parametrize("tick_ms", [10, 40])
def test_beam_is_off_within_250_ms_of_outage_and_resumes(
    connect_in_memory, make_emulator, make_driver, command, direction, tick_ms
):
    device, outage = make_emulator(), ByteFault("missing", 500 * MS, SECOND, 1, direction)
    harness = connect_in_memory(device, make_driver, tick_ns=tick_ms * MS, faults=[outage])
    harness.run_for_ms(1000, command)
    assert not harness.driver.ready
    [off_ns] = get_event_times_ns("beam off", device)
    bound_ns = harness.driver.halt_timeout_ns + harness.driver.beam_off_delay_ns
    assert off_ns - outage.start_ns <= bound_ns < 250 * MS
    assert harness.run_for_ms(1000, command)[-1].beam_on
    assert bool(harness.driver.session.lost_report_count) == (direction != "to_device")


@for_hifu_and_mlc
@pytest.mark.parametrize("drift_ppm", [-5000, 5000])
def test_device_enforces_deadline_across_clock_wrap(
    connect_in_memory, make_emulator, make_driver, command, drift_ppm
):
    device = make_emulator(board=EmulatedBoard(2**32 - 780_000, drift_ppm))
    harness = connect_in_memory(
        device, make_driver, faults=[ByteFault("missing", 470 * MS, SECOND, 1)]
    )
    harness.driver.set_deadline(500 * MS)
    harness.run_for_ms(1000, command)
    [tripped_ns] = get_event_times_ns("watchdog tripped", device)
    assert tripped_ns == pytest.approx(499 * MS + harness.driver.transit_ns, abs=0.1 * MS)
    assert get_event_times_ns("beam off", device)[0] <= 500 * MS + harness.driver.beam_off_delay_ns


@for_hifu_and_mlc
def test_command_past_its_deadline_does_not_turn_beam_on(
    connect_in_memory, make_emulator, make_driver, command
):
    harness = connect_in_memory(device := make_emulator(), make_driver)
    harness.driver.set_deadline(harness.now_ns)
    assert harness.run_for_ms(400, command)[-1].sequence > 25
    assert device.events == []


@pytest.mark.parametrize(
    ("make_emulator", "kind"), [(make_hifu_emulator, "hifu"), (make_agility_emulator, "mlc")]
)
def test_run_refuses_firmware_without_deadlines(make_emulator, kind, tmp_path, capsys):
    with EmulatorProcess(
        partial(make_emulator, board=EmulatedBoard(takes_deadlines=False)), 460_800
    ) as process:
        device = f"device={{kind: serial-{kind}, port: {process.port}, baud: 460800}}"
        assert main(["run", f"liver-{kind}", "--set", device, "--out", str(tmp_path)]) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "Upgrade the firmware" in message
    assert "Traceback" not in message
    assert not process.events


@for_hifu_and_mlc
@pytest.mark.parametrize("kind", ["corrupt", "split", "missing"])
def test_corrupted_bytes_never_become_readbacks(
    connect_in_memory, make_emulator, make_driver, command, kind
):
    true_states = []
    fault = ByteFault(kind, 0, SECOND, 0.005)
    harness = connect_in_memory(
        make_emulator(on_state=true_states.append), make_driver, faults=[fault], seed=3
    )
    states = harness.run_for_ms(2000, command)
    true_ns = np.array([state.time_ns for state in true_states])
    for state in states[10:]:
        true_state = true_states[np.abs(true_ns - state.time_ns).argmin()]
        assert (abs(true_state.time_ns - state.time_ns) < MS, true_state.beam_on) == (
            True,
            state.beam_on,
        )
    assert states[-1].beam_on
    metrics = harness.driver.get_link_metrics()
    for name in ("link_reports_lost", "link_frames_garbled"):
        assert bool(metrics[name]) == (kind != "split")


@for_hifu_and_mlc
def test_unplug_raises_on_every_call_and_trips_watchdog(
    connect_in_memory, make_emulator, make_driver, command
):
    harness = connect_in_memory(device := make_emulator(), make_driver, unplug_ns=500 * MS)
    for call in (
        partial(harness.run_for_ms, 1000, command),
        partial(harness.driver.send, SECOND, command),
    ):
        with pytest.raises(LinkError, match="unplugged"):
            call()
    harness.driver.close()
    device.advance_to(SECOND)
    assert [event.description for event in device.events] == [
        "beam on",
        "watchdog tripped",
        "beam off",
    ]
    assert device.events[-1].time_ns < 750 * MS


@pytest.mark.parametrize("reset_ms", [503, 511, 519])
def test_mu_count_continues_after_reset_with_bounded_loss(connect_in_memory, reset_ms):
    harness = connect_in_memory(
        device := make_agility_emulator(), SerialMlcDriver, resets_ns=[reset_ms * MS]
    )
    states = harness.run_for_ms(2500, make_mlc_command(stop=10))
    assert [event.description for event in device.events][:4] == [
        "beam on",
        "reset",
        "beam off",
        "beam on",
    ]
    true_mu = (
        10
        * (sum(get_event_times_ns("beam off", device)) - sum(get_event_times_ns("beam on", device)))
        / SECOND
    )
    assert np.diff([(s.time_ns, s.delivered_mu, s.sequence) for s in states], axis=0).min() >= 0
    assert (states[-1].delivered_mu, harness.driver.session.reset_count) == (10, 1)
    assert 0 < true_mu - 10 <= harness.driver.unaccounted_mu < 1


@pytest.mark.parametrize("bank", [0, 1])
@pytest.mark.parametrize("stick_ms", [100, 500])
def test_stuck_leaf_is_stationary_and_opposite_leaf_keeps_gap(connect_in_memory, bank, stick_ms):
    device = make_agility_emulator()
    device.jam_leaf(stick_ms * MS, bank, 3)
    harness, closed = connect_in_memory(device, SerialMlcDriver), make_mlc_command(0)

    def make_sweep_command(n):
        return MlcCommand(closed.leaves_mm + 15 * np.sin(n / 40), closed.jaws_mm, False, 0, 0)

    states = harness.run_for_ms(4000, make_sweep_command)
    leaves_mm = np.array([s.leaves_mm for s in states if s.time_ns > (stick_ms + 120) * MS])
    assert np.ptp(leaves_mm[:, bank, 3]) == 0
    assert np.ptp(leaves_mm[:, :, 4], axis=0).min() > 25
    assert min(np.diff(state.leaves_mm, axis=0).min() for state in states) >= 1 - 0.011
