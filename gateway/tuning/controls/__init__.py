"""The operator's controls over the tuner, which outlast restarts and reach every replica."""
