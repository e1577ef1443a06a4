"""Trials on a Deployment, under traffic and with no failed request."""

import asyncio
import shlex
import signal

import httpx
import pytest

from gateway.kubernetes.api import Api
from gateway.kubernetes.discovery import Watch
from gateway.kubernetes.objects import is_canary, is_leaving, is_ready
from gateway.tuning.changes import canaries
from tests.kubernetes.conftest import MTP, traffic
from tests.support.gateways import CHAT, GatewayProcess, chat
from tests.support.situations import DENSE
from tests.support.tuning import decided, in_phase, order, report, story, waits_for
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(400)]

CANARY = "vllm-main-canary"
WON = [("try", "mtp-4"), ("keep", "mtp-4")]
SLOWLY = {"trial_uptime": 600}  # a trial then stays in its comparison


@pytest.fixture(autouse=True)
def _short_notice(monkeypatch):
    """The only balancer is the gateway itself, which counts its own requests to a canary."""
    monkeypatch.setattr(canaries, "_NOTICE", 0.3)
    monkeypatch.setattr(canaries, "_SETTLES", 1)


def speculates(pod):
    return "--speculative-config" in pod["spec"]["containers"][0]["args"]


async def test_a_winner_is_rolled_out_and_an_operator_rolls_it_back_from_another_pod(install):
    site = await install(3, mode="auto")
    written = await site.args()
    async with site.gateway() as gateway, traffic(gateway) as answered:
        assert (await decided(gateway, "keep"))["evidence"]["gain"] > 1.2
        await site.runs("mtp-4", "mtp-4", "mtp-4")
        await until(lambda: not report(gateway)["trial"])
        assert story(gateway) == WON and f"main.{CANARY}" in answered
        assert await site.events() == ["TrialStarted", "SettingKept"]
        assert {each["declared"] for each in (await gateway.engines()).values()} == {"plain"}
    conflict = await site.helm("upgrade", check=False)
    assert conflict.returncode and "conflict" in conflict.stderr

    async with site.gateway() as gateway, traffic(gateway):
        await until(lambda: story(gateway) == WON)
        (target,) = report(gateway)["targets"]
        assert target["difference"].endswith("which the tuner kept, though its manifest says plain")
        assert "returns to plain" in (await order(gateway, "rollback"))["message"]
        await site.runs("plain", "plain", "plain")
        assert await site.args() == written and not report(gateway)["targets"][0]["pinned"]
    await site.helm("upgrade")
    async with site.gateway() as gateway:
        await until(lambda: report(gateway)["paused"])


async def test_a_loser_is_removed_and_no_other_gateway_tries_it_again(install):
    site = await install(3, mode="auto", engine={"speculative": MTP})
    template = (await site.deployment())["spec"]["template"]
    await site.limit_pods(3)
    site.kubelet.ends = lambda pod: False
    async with site.gateway() as gateway, traffic(gateway) as answered:
        await until(lambda: any(map(is_leaving, site.kubelet.pods.values())), 60)
        enough = len(answered) + 20
        await until(lambda: len(answered) > enough)
        assert report(gateway)["trial"]["phase"] == "draining"  # the canary waits for its place
        site.kubelet.ends = lambda pod: True
        await decided(gateway, "roll_back")
        await site.runs("mtp-4", "mtp-4", "mtp-4")
        await until(lambda: not report(gateway)["trial"])
    assert (await site.deployment())["spec"]["template"] == template
    async with site.gateway() as gateway, traffic(gateway):
        await waits_for(gateway, "no change is worth")
        assert story(gateway) == [("try", "plain"), ("roll_back", "mtp-4")]
    assert await site.events() == ["TrialStarted", "RolledBack"]


async def test_a_canary_that_never_becomes_ready_is_removed_and_its_replica_returned(install):
    site = await install(3, mode="auto")
    await site.patch({"spec": {"progressDeadlineSeconds": 4}})
    site.kubelet.loads = lambda pod: not is_canary(pod)
    async with site.gateway() as gateway, traffic(gateway):
        assert "not ready in 4 s" in (await decided(gateway, "roll_back"))["reason"]
        await site.runs("plain", "plain", "plain")
        await waits_for(gateway, "no change is worth")
        assert story(gateway) == [("try", "mtp-4"), ("roll_back", "plain")]


@pytest.mark.slow
async def test_a_canary_that_crashes_is_removed(install):
    site = await install(3, mode="auto", **SLOWLY)
    site.kubelet.crashes[CANARY] = 1
    async with site.gateway() as gateway, traffic(gateway):
        assert "its canary crashed" in (await decided(gateway, "roll_back"))["reason"]
        await site.runs("plain", "plain", "plain")


async def test_a_single_engine_is_tuned_on_an_extra_gpu_and_a_persons_undo_holds(install):
    site = await install(1, gpus=3, mode="auto", extra_gpu=True)
    await site.limit_pods(2)
    async with site.gateway() as gateway, traffic(gateway):
        await decided(gateway, "keep")
        await site.runs("mtp-4")  # the canary gave its quota to the rollout
        await site.tool("kubectl", "rollout", "undo", "deployment/vllm-main")
        await site.runs("plain")
        await waits_for(gateway, "written by hand")
        assert story(gateway) == WON


async def test_a_rollout_that_gets_stuck_is_taken_back_while_the_canary_serves(install):
    in_place = {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}
    site = await install(1, gpus=2, mode="auto", extra_gpu=True, engine=in_place)
    site.kubelet.loads = is_canary
    async with site.gateway() as gateway, traffic(gateway):
        await decided(gateway, "keep")
        await site.patch({"spec": {"progressDeadlineSeconds": 4}})
        assert "progress deadline" in (await decided(gateway, "roll_back"))["reason"]
        await site.patch({"spec": {"progressDeadlineSeconds": 600}})
        await asyncio.sleep(1)  # longer than a canary takes to leave
        assert is_ready(site.kubelet.pods[CANARY])
        site.kubelet.loads = lambda pod: not speculates(pod)
        await site.runs("plain")


async def test_no_replica_is_stopped_for_a_canary_that_would_be_refused(install, monkeypatch):
    monkeypatch.setattr(canaries, "RETRY", 0.05)
    site = await install(3, mode="auto")
    pods = set(site.kubelet.pods)
    strict = "pod-security.kubernetes.io/enforce=restricted"
    await site.tool("kubectl", "label", "namespace", site.namespace, strict)
    async with site.gateway() as gateway, traffic(gateway):
        assert "violates PodSecurity" in (await decided(gateway, "abandon"))["reason"]
    assert set(site.kubelet.pods) == pods


async def test_with_argo_cd_in_charge_only_the_canary_changes_and_the_patch_is_handed_over(install):
    site = await install(2, gpus=3, mode="auto")
    await site.patch({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "a"}}})
    generation = (await site.deployment())["metadata"]["generation"]
    async with site.gateway() as gateway:
        await waits_for(gateway, "Argo CD manages its replicas")
    async with site.gateway(extra_gpu=True) as gateway, traffic(gateway):
        await decided(gateway, "hand_over")
        await site.runs("plain", "plain")
        await waits_for(gateway, "waits to be applied")
        assert (await site.deployment())["metadata"]["generation"] == generation
        assert await site.events() == ["TrialStarted", "PatchHandedOver"]
        (proposal,) = report(gateway)["proposals"]
        await site.tool(*shlex.split(proposal["command"]))
        await site.runs("mtp-4", "mtp-4")
        await until(lambda: not report(gateway)["proposals"])
        (target,) = report(gateway)["targets"]
        assert (target["pinned"], target["difference"]) == (False, None)


async def test_a_trial_gives_way_to_scaling_to_an_edit_and_to_an_autoscaler(install):
    site = await install(3, gpus=4, mode="auto", **SLOWLY)
    await site.patch({"spec": {"template": {"metadata": {"annotations": {"revision": "2"}}}}})

    async def abandoned(change, *pods):
        await in_phase(gateway, "comparing")
        await order(gateway, "pause")  # so that the next trial waits until this test is ready
        await site.tool("kubectl", *change.split(), "deployment/vllm-main")
        await site.runs(*pods)
        await until(lambda: not report(gateway)["trial"])
        assert story(gateway)[-1] == ("abandon", "plain")
        return report(gateway)["decisions"][0]["reason"]

    async with site.gateway() as gateway, traffic(gateway):
        # This also gives the Deployment the annotations of that revision, with no trial's mark.
        assert "someone changed" in await abandoned("rollout undo", *["plain"] * 3)
        await order(gateway, "resume")
        assert "scaled to 4" in await abandoned("scale --replicas=4", *["plain"] * 4)
        await site.tool("kubectl", "autoscale", "deployment/vllm-main", "--max=8")
        await until(lambda: "an autoscaler" in (report(gateway)["targets"][0]["obstacle"] or ""))


async def test_routing_and_a_trial_outlast_a_restart_of_the_api_server(install, plane):
    site = await install(3, mode="auto")
    site.kubelet.loads = lambda pod: not is_canary(pod)
    async with site.gateway() as gateway, traffic(gateway) as answered:
        await until(lambda: site.kubelet.pods.get(CANARY, {}).get("status", {}).get("podIP"), 60)
        plane.stop_api_server()
        try:
            warning = await until(lambda: gateway.gateway.warnings.get("kubernetes"))
            assert "does not answer" in warning
            enough = len(answered) + 20
            await until(lambda: len(answered) > enough)
        finally:
            await asyncio.to_thread(plane.start_api_server)
        site.kubelet.loads = lambda pod: True
        await site.runs("mtp-4", "mtp-4", "mtp-4", timeout=100)
        assert story(gateway) == WON
        await until(lambda: not gateway.gateway.warnings)
    await follow_from_an_expired_version(site)


async def follow_from_an_expired_version(site):
    """A server that has restarted remembers no earlier version. That is no cause for a warning."""
    api, lists, problems = Api(), [], set()

    async def list_first_from_long_ago(*subject, real=api.list):
        lists.append(await real(*subject))
        return lists[-1] if len(lists) > 1 else (lists[0][0], "1")

    api.list = list_first_from_long_ago
    watch = Watch(api, "Pod", site.namespace, "app=vllm", lambda: problems.add(watch.problem))
    try:
        await until(lambda: len(lists) == 2)
        await site.patch({"spec": {"replicas": 2}})
        await until(lambda: len(watch.objects) == 2)
    finally:
        watch.task.cancel()
        await api.close()
    assert problems == {None}


async def test_a_gateway_that_is_killed_at_each_step_leaves_its_successor_able_to_finish(
    install, tmp_path
):
    """The checked traffic goes through a gateway that only routes, as it would through llm-d."""
    site = await install(3, mode="auto")
    kubelet, body = (
        site.kubelet,
        chat(model=DENSE, simulated={"workload": "math", "output_tokens": 40}),
    )

    async def feed(process):
        async with httpx.AsyncClient(base_url=process.url, trust_env=False, verify=False) as http:
            while True:
                try:
                    await http.post(CHAT, json=body)
                except httpx.TransportError:
                    await asyncio.sleep(0.2)

    async def kill_when(reached, **tuning):
        """Starts a gateway with no files of the last one's, and kills it at that step."""
        old = kubelet.pods.get(CANARY, {}).get("metadata", {}).get("uid")

        def canary():
            pod = kubelet.pods.get(CANARY)
            return pod if pod and pod["metadata"]["uid"] != old else None

        with GatewayProcess(tmp_path, "--config", site.policy_file(**tuning)) as process:
            feeding = asyncio.gather(*(feed(process) for _ in range(3)))
            try:
                await until(lambda: reached(canary()), 90)
                process.stop(signal.SIGKILL)
            finally:
                feeding.cancel()
                await asyncio.wait([feeding])
        assert (await site.deployment())["spec"]["replicas"] == 2

    async with (
        site.gateway(mode="advise", state={"namespace": "other"}) as router,
        traffic(router, 1),
    ):
        kubelet.ends = lambda pod: False
        await kill_when(lambda _: any(map(is_leaving, kubelet.pods.values())))  # one is lent
        kubelet.ends, kubelet.loads = lambda pod: True, lambda pod: not is_canary(pod)
        await kill_when(lambda pod: pod and pod["status"].get("podIP"))  # the canary loads
        kubelet.loads = lambda pod: True
        await kill_when(lambda pod: pod and is_ready(pod), **SLOWLY)  # it is compared
        kubelet.loads = lambda pod: is_canary(pod) or not speculates(pod)
        await kill_when(  # it is rolled out
            lambda _: any(speculates(e) and not is_canary(e) for e in kubelet.pods.values())
        )
        kubelet.ends, kubelet.loads = lambda pod: not is_canary(pod), lambda pod: True
        await kill_when(lambda _: is_leaving(kubelet.pods[CANARY]))  # the canary is removed
        kubelet.ends = lambda pod: True
        async with site.gateway(mode="advise"):
            await site.runs("mtp-4", "mtp-4", "mtp-4")
    events = await site.events()
    assert events[:7] == ["TrialStarted", "TrialAbandoned"] * 3 + ["TrialStarted"]


@pytest.mark.slow
async def test_a_gateway_that_is_stopped_removes_its_canary(install):
    site = await install(3, mode="auto")
    site.kubelet.loads = lambda pod: not is_canary(pod)
    async with site.gateway() as gateway, traffic(gateway):
        await until(lambda: CANARY in site.kubelet.pods, 60)
    await site.runs("plain", "plain", "plain")
    assert await site.events() == ["TrialStarted", "TrialAbandoned"]
