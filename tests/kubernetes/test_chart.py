"""The Helm chart, as Helm and a real API server take it."""

import json
import os
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from engines.launch import flags
from engines.launch.command import with_plugin
from engines.plugin import install
from gateway.config import load_config
from gateway.kubernetes.containers import VllmContainer
from policies.settings import Setting
from tests.support.control_plane import CHART
from tests.support.gateways import DRAFTGATE, ROOT, write_policy
from tests.support.programs import KUBERNETES
from tests.support.waiting import wait_for

pytestmark = pytest.mark.kubernetes

MANIFESTS = ROOT / "deploy/kubernetes"
VALUES = sorted(CHART.glob("values*.yaml"))


@pytest.fixture(autouse=True)
def _secrets(monkeypatch):
    for name in ("APP_KEY", "ADMIN_KEY", "ENGINE_KEY", "REDIS_PASSWORD"):
        monkeypatch.setenv(name, f"{name.lower()}/+=")  # as `openssl rand -base64` gives


def render(plane, *args):
    text = plane.tool("helm", "template", "draftgate", CHART, *args).stdout
    found = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def is_service(resource):
    return resource["kind"] == "Service"


def pod_of(resources, name):
    return resources["Deployment", name]["spec"]["template"]["spec"]


def policy_of(resources, folder):
    path = folder / "policy.yaml"
    path.write_text(resources["ConfigMap", "draftgate"]["data"]["policy.yaml"])
    return path


@pytest.fixture(scope="module")
def monitoring(plane):
    """The Prometheus Operator's kinds, without their schemas."""
    group = "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    with plane.client() as http:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
            body = {"metadata": {"name": f"{names['plural']}.{group}"}, "spec": spec}
            path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            http.post(path, json=body).raise_for_status()
        wait_for(lambda: http.get(f"/apis/{group}/v1").text.count('"singularName"') == 2)


@pytest.mark.parametrize("values", VALUES[1:], ids=lambda path: path.stem)
def test_the_chart_passes_lint_is_accepted_and_writes_a_valid_policy(
    plane, monitoring, values, tmp_path
):
    args = ("-f", values, "--set", "monitoring.enabled=true", "--namespace", values.stem)
    plane.tool("helm", "lint", "--strict", CHART, *args)
    plane.tool("helm", "install", "draftgate", CHART, "--create-namespace", *args)
    resources, version = render(plane, *args), kubernetes_validate.utils.latest_version()
    for each in resources.values():
        if "coreos" not in each["apiVersion"]:
            kubernetes_validate.validate(each, version, strict=True)
    assert all(each.kubernetes for each in load_config(policy_of(resources, tmp_path)).engines)
    alerts = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert resources["PrometheusRule", "draftgate"]["spec"] == alerts
    for (kind, name), each in resources.items():
        if kind == "ServiceMonitor":
            labels = [e["metadata"].get("labels") for e in resources.values() if is_service(e)]
            assert each["spec"]["selector"]["matchLabels"] in labels
        if kind == "Deployment":
            assert all("livenessProbe" in one for one in pod_of(resources, name)["containers"])


def test_the_engines_run_the_plugin_as_the_gateway_would_launch_it(plane, tmp_path):
    pod = pod_of(render(plane), "vllm-main")
    vllm = VllmContainer.of(pod)
    declared = yaml.safe_load((CHART / "values.yaml").read_text())["engines"]["deployments"][0]
    assert vllm.setting == Setting.from_config(declared["speculative"], live=True)
    config, wanted = with_plugin(vllm.setting, 256)
    given = flags.parse(vllm.spec["args"])
    assert json.loads(flags.text(given, "--speculative-config")) == config
    assert flags.parse(wanted).items() <= given.items()

    (init,) = pod["initContainers"]
    (mount,) = init["volumeMounts"]
    assert mount | {"readOnly": True} in vllm.spec["volumeMounts"]
    path = {"name": "PYTHONPATH", "value": f"{mount['mountPath']}/{install.ARCHIVE}"}
    assert path in vllm.spec["env"]
    args = [str(tmp_path) if each == mount["mountPath"] else each for each in init["args"]]
    subprocess.run([DRAFTGATE, *args], check=True)
    bare = [sys.executable, "-S", "-P", "-c", "import engines.plugin.protocol"]
    subprocess.run(bare, env={"PYTHONPATH": str(tmp_path / install.ARCHIVE)}, check=True)


def test_prometheus_may_reach_the_engines_and_the_gateway_has_only_a_role(plane, tmp_path):
    (values := tmp_path / "values.yaml").write_text("policy: {tuning: {mode: off}}")
    resources = render(plane, "-f", values, "--set", "rbac.tune=false")
    (rule,) = resources["NetworkPolicy", "vllm"]["spec"]["ingress"]
    allowed = [list(peer["podSelector"]["matchLabels"].values()) for peer in rule["from"]]
    assert allowed == [["draftgate"], ["prometheus"]]
    assert not [kind for kind, _ in resources if kind.startswith("Cluster")]
    rules = [
        each for each in resources["Role", "draftgate"]["rules"] if "resourceNames" not in each
    ]
    assert {verb for each in rules for verb in each["verbs"]} == {"get", "list", "watch"}
    checked = subprocess.run(
        [DRAFTGATE, "check", policy_of(resources, tmp_path)], capture_output=True, env=os.environ
    )
    assert b"main: find the pods with app=vllm,setting=main" in checked.stdout
    assert b"tuning off" in checked.stdout


def test_replicas_without_redis_are_refused(plane, tmp_path):
    values = write_policy(tmp_path, {"redis": {"enabled": False}})
    refusal = plane.tool("helm", "template", CHART, "-f", values, check=False)
    assert "Several replicas need Redis" in refusal.stderr


def test_the_kustomize_manifests_are_what_the_chart_renders(plane, tmp_path):
    env = {"PATH": f"{KUBERNETES}:{os.defpath}", "KUBECONFIG": str(plane.admin)}
    subprocess.run([ROOT / "scripts/render-manifests", tmp_path], check=True, env=env)
    rendered = {path.name: path.read_text() for path in tmp_path.iterdir()}
    committed = {path.name: path.read_text() for path in MANIFESTS.iterdir()}
    del committed["kustomization.yaml"]
    assert committed == rendered, "run scripts/render-manifests"


APPLY = ("kubectl", "apply", "-k", MANIFESTS)
TAKE_OVER = (
    *("helm", "install", "draftgate", CHART, "-f", CHART / "values-from-kustomize.yaml"),
    *("--take-ownership", "--force-conflicts"),
)


@pytest.mark.parametrize("steps", [[APPLY, TAKE_OVER], [TAKE_OVER]], ids=["kustomize", "helm"])
def test_what_the_last_release_deployed_is_upgraded_in_place(plane, steps, request):
    namespace = f"released-{request.node.callspec.id}"

    def kubectl(*args):
        return plane.tool("kubectl", "--namespace", namespace, *args).stdout

    def deployed():
        found = json.loads(kubectl("get", "deployments,services", "-o", "json"))["items"]
        return {
            each["metadata"]["uid"]: each["spec"]["selector"]
            if is_service(each)
            else (
                each["spec"]["replicas"],
                VllmContainer.of(each["spec"]["template"]["spec"]).setting,
            )
            for each in found
        }

    kubectl("create", "namespace", namespace)
    kubectl("apply", "-f", ROOT / "tests/released/manifests.yaml")
    before = deployed()
    for step in steps:
        plane.tool(*step, "--namespace", namespace)
        assert deployed() == before and len(before) == 10
        assert "kubernetes:" in kubectl("get", "configmap", "draftgate", "-o", "yaml")
        kubectl("get", "pods", f"--as=system:serviceaccount:{namespace}:draftgate")
