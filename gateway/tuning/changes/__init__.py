"""The ways in which the tuner changes an engine: launched processes, and Deployments."""
