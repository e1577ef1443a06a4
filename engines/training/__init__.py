"""Trains a drafter for a target model, by running vLLM and the `speculators` package."""


class TrainingError(Exception):
    """Training can't start as it was asked to. The message names the cause and the fix."""
