description: A fixed focus that fires while the lesion is forecast within 2 mm of it.
extends: liver-hifu
controller: {kind: gate, window_mm: 2}
limits: {error_mm_rms: 1.5, duty_cycle: 0.3}
