"""The gateway's side of advice and tuning. The decisions are made in `policies.planning`."""
