"""Drafters trained on a CPU, for SmolLM2, and the real engines that serve them."""
