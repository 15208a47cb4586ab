format: 1
description: liver-mlc, with changes to scanner.matrix, learning.duration_s, learning.budget_ms,
  duration_s, estimator.kind, anatomy.lesion_diameter_mm, forecast.horizon_ms, device.kind,
  limits.heating_efficiency.
seed: 0
duration_s: 1.6
learning:
  duration_s: 2.5
  budget_ms: 200.0
anatomy:
  subject: 0
  lesion_diameter_mm: 12.0
  lesion_contrast: 1.4
breathing:
  kind: irregular
  depth_mm: 10.0
  depth_variation: 0.25
  depth_correlation: 0.5
  period_s: 4.2
  period_variation: 0.2
  exhale_scatter_mm: 0.5
  drift_mm_per_min: 0.5
  cardiac_mm: 0.2
  roughness_mm: 0.2
events: []
stage:
  kind: none
scanner:
  kind: epi
  matrix:
  - 32
  - 32
  pixel_mm: 2.0
  thickness_mm: 6.0
  slices: 1
  slice_gap_mm: 0.0
  slice_order: interleaved
  frame_rate_hz: 10.0
  acquisition_ms: null
  readout_ms: 46.0
  snr: 12.0
  field_t: 1.5
  echo_time_ms: 26.0
  field_drift_ppm_per_min: 0.01
  plane:
    orientation: coronal
    tilt_deg: null
    swivel_deg: 0.0
    spin_deg: 0.0
    offset_mm:
    - 0.0
    - 0.0
    - 0.0
target:
  frame: null
  point_px: null
  file: null
  slice: null
transport:
  delay_ms: 10.0
  jitter_ms: 1.5
  loss: 0.0
processing:
  budget_ms: 5.0
  charge: budget
control:
  tick_ms: 10.0
estimator:
  kind: truth
predictor:
  kind: adaptive
  ridge_mm2: 1.0
  memory_s: 120.0
controller:
  kind: track
interlock:
  min_confidence: 0.5
  jump_mm: 2.0
  settle_ms: 400.0
  off_within_periods: 2.5
device:
  kind: serial-mlc
  port: null
  baud: 460800
  preset: null
  leaf_widths_mm: null
  leaves_along: null
  speed_mm_per_s: null
  acceleration_mm_per_s2: null
  min_gap_mm: null
  retraction_mm: null
  overtravel_mm: null
  cycle_ms: null
  delay_ms: null
  beam_on_delay_ms: null
  beam_off_delay_ms: null
  max_mu_per_min: null
  gantry_deg_per_s: null
aperture:
  kind: contour
  gantry_deg: 0.0
  collimator_deg: null
  couch_deg: 0.0
  mu: null
  margin_mm: 0.0
plan:
  file: null
  beam: null
leaves:
  under_weight: 1.0
  over_weight: 1.0
  tolerance_mm: 2.0
  jaw_margin_mm: 10.0
  wait_within_mm: 3.0
faults: []
output:
  kind: none
forecast:
  horizon_ms: 100.0
limits:
  latency_ms: 80.0
  end_to_end_ms: null
  lateness_ms: 2.0
  lag_mismatch_ms: null
  stage_mm_rms: 0.5
  error_mm_rms: 1.0
  error_over_3mm_share: 0.01
  error_mm_max: null
  through_plane_mm_rms: 0.5
  dice_3d: null
  centroid_mm_mean: null
  exposure_excess_cm2: 0.3
  gamma_pass_rate: null
  heating_efficiency: 0.9
  temperature_error_c_rms: null
  target_coverage: null
  duty_cycle: 0.95
  reference_coverage: 0.5
