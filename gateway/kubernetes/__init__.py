"""Reads and watches a Kubernetes cluster, and makes engines of its vLLM pods."""
