format: 1
description: liver-ablation, with changes to scanner.matrix, learning.duration_s,
  learning.budget_ms, duration_s, estimator.kind.
seed: 0
duration_s: 0.6
learning:
  duration_s: 2.5
  budget_ms: 200.0
anatomy:
  subject: 0
  lesion_diameter_mm: 20.0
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
  kind: direct-pca
  modes: 6
  alpha: 0.45
  relearn: true
predictor:
  kind: adaptive
  ridge_mm2: 1.0
  memory_s: 120.0
controller:
  kind: track
servo:
  kind: none
interlock:
  min_confidence: 0.5
  jump_mm: 2.0
  settle_ms: 400.0
  off_within_periods: 2.5
device:
  kind: mock-hifu
  delay_ms: 10.0
  update_rate_hz: 100.0
  lateral_range_mm: 15.0
  axial_range_mm: 25.0
  time_constant_ms: 0.0
  speed_mm_per_s: null
power:
  kind: model
  max_w: 150.0
  max_compensation: 2.0
  too_hot_c: 35.0
  stop_at_cem43: null
  rise_c: 22.0
  ramp_s: 18.0
  horizon_s: 1.0
  gain_c_per_w: 1.0
thermometry:
  kind: hybrid
  ppm_per_c: 0.009
  heat_turns_phase: down
  heated_margin_mm: 15.0
  background_degree: 4
  damping_mm: 0.3
array:
  file: null
  elements: 256
  element_radius_mm: 3.3
  curvature_mm: 130.0
  aperture_mm: 154.0
  layout_seed: 0
  narrowing: 1.47
  frequency_mhz: 1.0
  depth_mm: 60.0
  sound_speed_m_s: 1545.0
  attenuation_np_m_mhz: 7.0
tissue:
  density_kg_m3: 1000.0
  heat_capacity_j_kg_k: 3640.0
  conductivity_w_m_k: 0.53
  perfusion_kg_m3_s: 8.3
  absorbed_share: 1.0
  fine_reach_mm: 13.0
  refinement: 1.0
  body_c: 37.0
faults: []
output:
  kind: none
forecast:
  horizon_ms: null
limits:
  latency_ms: 80.0
  end_to_end_ms: null
  lateness_ms: 2.0
  lag_mismatch_ms: null
  stage_mm_rms: 0.5
  error_mm_rms: 1.0
  error_over_3mm_share: 0.01
  error_mm_max: null
  through_plane_mm_rms: 0.35
  dice_3d: null
  centroid_mm_mean: null
  exposure_excess_cm2: null
  gamma_pass_rate: null
  heating_efficiency: 0.92
  temperature_error_c_rms: 1.0
  target_coverage: null
  duty_cycle: 0.9
  reference_coverage: 0.5
