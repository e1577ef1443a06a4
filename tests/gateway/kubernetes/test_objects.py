import pytest

from gateway.kubernetes.objects import waits_for_room

READY = {
    "metadata": {},
    "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
}
LEAVING = READY | {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}
UNPLACED = {
    "metadata": {},
    "status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]},
}


@pytest.mark.parametrize(
    ("pods", "waits"),
    [
        ([READY, UNPLACED], True),
        ([READY], False),
        ([UNPLACED], False),
        ([LEAVING, UNPLACED], False),
        ([READY, LEAVING, UNPLACED], False),
    ],
)
def test_a_rollout_waits_for_the_canarys_gpu_only_if_no_old_pod_makes_room(pods, waits):
    lagging = {"spec": {"replicas": 1}, "status": {"availableReplicas": 1}}
    assert waits_for_room(lagging, pods) == waits
