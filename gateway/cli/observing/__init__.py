"""Reads engines with no gateway: from their /metrics, or from a Prometheus that scrapes them."""
