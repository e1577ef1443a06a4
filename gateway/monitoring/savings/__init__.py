"""What speculation saves: read from the engines' counters, kept for 90 days, and reported."""
