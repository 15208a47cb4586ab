description: HIFU tracks a point in a recorded cine (scanner.file), scored against a track (reference.file).
duration_s: null
scanner: {kind: recorded}
# Half an acquisition at 5 Hz is already 100 ms. State 80 ms for a cine of 10 Hz.
limits: {latency_ms: 120, error_mm_rms: 1.5, duty_cycle: 0.9}
