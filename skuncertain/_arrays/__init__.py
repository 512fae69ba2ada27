"""Labels, rows, logits, measures and splits: no estimator, and no torch."""
