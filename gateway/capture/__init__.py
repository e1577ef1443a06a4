"""Keeps a sample of the traffic, as token ids, to train a drafter on."""
