"""Output processing: from a `StepResult` to a `RequestOutput`."""
