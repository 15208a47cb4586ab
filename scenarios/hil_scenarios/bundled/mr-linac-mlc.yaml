description: An MR-linac's delays, with sagittal and coronal planes at 4 frames a second in all, and about 300 ms until its 7 mm leaves act.
duration_s: 120
learning: {duration_s: 30}
anatomy: {lesion_diameter_mm: 30}
scanner: {kind: bssfp, slices: 1, thickness_mm: 5, frame_rate_hz: 4, plane: {tilt_deg: 0}, cross_planes: [{orientation: coronal}]}
transport: {delay_ms: 60, jitter_ms: 10}
processing: {budget_ms: 30}
device: {kind: mock-mlc, preset: unity, delay_ms: 60}
# Leaves this wide follow motion across them better when the fit is tight, and a waiting pair only leaks.
leaves: {over_weight: 1.5, wait_within_mm: 0}
# Left to right is imaged at only 2 Hz, and lies across the leaves, whose width alone costs 0.33 mm.
limits: {latency_ms: 230, end_to_end_ms: 330, error_mm_rms: 2, through_plane_mm_rms: 0.7, error_over_3mm_share: 0.1, exposure_excess_cm2: 0.6, duty_cycle: 0.9}
