"""Decisions, with no I/O and no clock of their own: classifier, estimates, routers, planner."""
