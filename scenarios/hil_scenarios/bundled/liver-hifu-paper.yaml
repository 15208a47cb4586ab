description: The direct-PCA paper's method and 50 + 10 + 30 ms, which fails the 80 ms limit.
extends: liver-hifu
transport: {delay_ms: 10, jitter_ms: 0}
processing: {budget_ms: 30}
learning: {budget_ms: 3000}
estimator: {kind: direct-pca-paper}
predictor: {kind: hold}
