"""Which engines there are, from the policy file, DNS and the launcher, and their state."""
