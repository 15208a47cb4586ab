description: HIFU tracks a liver lesion in 3D, from sagittal and coronal EPI planes that alternate and follow it.
extends: liver-hifu
scanner:
  plane: {orientation: sagittal, tilt_deg: 0}
  cross_planes: [{orientation: coronal}]
  slice_tracking: true
limits: {latency_ms: 80, error_mm_rms: 0.65, through_plane_mm_rms: 0.5, duty_cycle: 0.9}
