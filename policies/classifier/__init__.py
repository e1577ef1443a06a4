"""Sorts a request into a workload, and finds the traits that move its acceptance."""

from policies.classifier.classifier import Classifier, UnknownWorkload
from policies.classifier.rules import MAX_WORKLOADS, WorkloadRule, workloads_of

__all__ = ["MAX_WORKLOADS", "Classifier", "UnknownWorkload", "WorkloadRule", "workloads_of"]
