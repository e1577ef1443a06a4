"""Learns acceptance, step times and traffic from what engines report.

A request's time is factored into its steps (`acceptance`) and the time a step takes (`step_times`),
so that what was learned holds when the load or the mix moves. Every estimate is a fading mean of
clipped values: it stays finite whatever it is fed, and forgets whatever was wrong.

Here and in `policies.routing`, a constant marked "tuned" was found on `loadtests.routing`'s cases.
One marked "chosen" is a judgement that no benchmark has tested.
"""
