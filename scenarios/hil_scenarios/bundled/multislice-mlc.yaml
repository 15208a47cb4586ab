description: An MLC follows the forecast volume, from the manifold paper's ten slices at 3 frames a second.
duration_s: 330
learning: {duration_s: 333, budget_ms: 5000}
anatomy: {lesion_diameter_mm: 30}
scanner: {kind: bssfp, plane: {tilt_deg: 0}}
estimator: {kind: manifold}
predictor: {kind: manifold}
device: {kind: mock-mlc}
forecast: {horizon_ms: 330}
# Left to right is through the untilted slices, and across the leaves.
limits: {latency_ms: 250, through_plane_mm_rms: 0.7, dice_3d: 0.93, centroid_mm_mean: 1.0, error_mm_rms: 1.5, error_over_3mm_share: 0.03}
