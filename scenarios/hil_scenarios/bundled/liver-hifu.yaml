description: HIFU tracks a liver lesion under irregular breathing, from 10 Hz EPI.
duration_s: 120
breathing: {kind: irregular}
scanner: {kind: epi}
estimator: {kind: direct-pca}
predictor: {kind: adaptive}
controller: {kind: track}
device: {kind: mock-hifu}
limits: {latency_ms: 80, error_mm_rms: 0.5, through_plane_mm_rms: 0.35, duty_cycle: 0.95}
