format: 1
description: HIFU tracks a liver lesion under irregular breathing, from 10 Hz EPI.
seed: 0
duration_s: 1.0
learning:
  duration_s: 4.0
  budget_ms: 1000.0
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
scanner:
  kind: epi
  matrix:
  - 32
  - 32
  pixel_mm: 3.0
  thickness_mm: 6.0
  frame_rate_hz: 10.0
  acquisition_ms: null
  readout_ms: 46.0
  snr: 12.0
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
interlock:
  min_confidence: 0.5
  jump_mm: 2.0
  settle_ms: 400.0
device:
  kind: mock-hifu
  delay_ms: 10.0
  update_rate_hz: 100.0
  lateral_range_mm: 15.0
  axial_range_mm: 25.0
limits:
  latency_ms: 80.0
  end_to_end_ms: null
  error_mm_rms: 0.5
  error_over_3mm_share: 0.01
  error_mm_max: null
  through_plane_mm_rms: 0.35
  duty_cycle: 0.95
  reference_coverage: 0.5
