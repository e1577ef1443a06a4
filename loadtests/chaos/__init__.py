"""Requests on loopback while engines, Redis and a replica fail."""
