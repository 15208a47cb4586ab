import pytest

from hil_drivers.core.clock import MS
from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.connections import ImageArrival
from hil_drivers.devices.openigtlink.messages import ProtocolError
from hil_drivers.devices.openigtlink.timing import FrameTiming


def make_arrival(time_ms, age_ms=70):
    return ImageArrival(time_ms * MS, (time_ms - age_ms) * MS)


def make_timing(age_ms=70, **options):
    return FrameTiming(
        FrameTiming.Options(**options), [make_arrival(100 * i, age_ms) for i in range(8)]
    )


def estimate_centre_ms(timing, *times_ms):
    return (timing.estimate_end_ns(make_arrival(*times_ms)) - timing.acquisition_ns // 2) / MS


@pytest.mark.parametrize(
    ("options", "age_ms"),
    [
        ({}, 50 + 100),
        ({"acquisition_ms": 60, "transport_ms": 0}, 30),
        ({"period_ms": 110, "transport_ms": 25}, 55 + 25),
        ({"stamps": "centre"}, 70),
        ({"stamps": "end", "acquisition_ms": 60}, 70 + 30),
    ],
)
def test_frame_age_at_arrival_follows_options(options, age_ms):
    assert estimate_centre_ms(make_timing(**options), 1000) == 1000 - age_ms


def test_late_frame_is_timed_from_due_time():
    frame_timing = make_timing(transport_ms=10)
    assert [estimate_centre_ms(frame_timing, time_ms) for time_ms in (1000, 1140, 1200)] == [
        940,
        1040,
        1140,
    ]


def test_burst_after_gap_is_refused():
    frame_timing = make_timing(transport_ms=10)
    estimate_centre_ms(frame_timing, 1000)
    for time_ms in (1400, 1401, 1402):
        with pytest.raises(ProtocolError, match="age is unknown"):
            estimate_centre_ms(frame_timing, time_ms)
    assert estimate_centre_ms(frame_timing, 1500) == 1440


@pytest.mark.parametrize(("age_ms", "problem"), [(1, "before its acq"), (170, "does not follow")])
def test_impossible_timestamp_is_refused(age_ms, problem):
    frame_timing = make_timing(stamps="centre")
    estimate_centre_ms(frame_timing, 1000)
    with pytest.raises(ProtocolError, match=problem):
        estimate_centre_ms(frame_timing, 1100, age_ms)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"stamps": "end", "age_ms": 3_600_000}, "does not agree"),
        ({"period_ms": 200}, "came 100.0 ms apart"),
        ({"acquisition_ms": 150}, "longer than the frame period"),
    ],
)
def test_options_that_contradict_initial_frames_are_refused(options, problem):
    with pytest.raises(InputError, match=problem):
        make_timing(**options)


def make_bursts(count, burst_length, clock_offset_ms):
    """Return frames that end every 100 ms, and are sent together 10 ms after each burst's last."""
    arrivals_ms = (100 * (i // burst_length + 1) * burst_length - 90 for i in range(count))
    return [
        ImageArrival(arrival_ms * MS, (100 * i + clock_offset_ms) * MS)
        for i, arrival_ms in enumerate(arrivals_ms)
    ]


@pytest.mark.parametrize("burst_length", [2, 3, 8])
@pytest.mark.parametrize("clock_offset_ms", [-3_600_000, 40, 86_400_000])
def test_stamped_bursts_are_timed_without_synchronised_clocks(burst_length, clock_offset_ms):
    arrivals = make_bursts(48, burst_length, clock_offset_ms)
    timing = FrameTiming(FrameTiming.Options(transport_ms=10), arrivals[:8])
    assert timing.period_ns == 100 * MS
    ends_ms = [timing.estimate_end_ns(arrival) / MS for arrival in arrivals]
    assert ends_ms == pytest.approx(range(0, 4800, 100), abs=0.2)


def test_growing_backlog_counts_as_latency():
    timing = make_timing(transport_ms=10)
    for index in range(100):
        arrival = ImageArrival((1000 + 110 * index) * MS, (930 + 100 * index) * MS)
        age_ms = (arrival.time_ns - timing.estimate_end_ns(arrival)) / MS
    assert age_ms == pytest.approx(10 + 990, abs=3)


def test_sender_clock_that_is_set_back_costs_one_frame():
    timing = make_timing(transport_ms=10)
    estimate_centre_ms(timing, 1000)
    with pytest.raises(ProtocolError, match="age is unknown"):
        estimate_centre_ms(timing, 1100, 5000)
    assert estimate_centre_ms(timing, 1200, 5000) == 1140


@pytest.mark.parametrize("get_timestamp_ns", [lambda i: None, lambda i: 7, lambda i: i * 10**9])
def test_timestamps_that_are_not_a_clock_are_ignored(get_timestamp_ns):
    arrivals = [ImageArrival(100 * i * MS, get_timestamp_ns(i)) for i in range(9)]
    timing = FrameTiming(FrameTiming.Options(transport_ms=10), arrivals[:8])
    assert [timing.estimate_end_ns(arrival) / MS for arrival in arrivals[7:]] == [690, 790]


@pytest.mark.parametrize(("stamps", "message"), [("end", "does not stamp"), ("relative", "bursts")])
def test_unstamped_bursts_are_refused_with_their_cause(stamps, message):
    arrivals = [arrival._replace(timestamp_ns=None) for arrival in make_bursts(8, 3, 0)]
    with pytest.raises(InputError, match=message):
        FrameTiming(FrameTiming.Options(stamps=stamps), arrivals)
