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
from gateway.tuning.changes.records import Deployment
from gateway.tuning.journal import Step
from policies.settings import Setting
from tests.support.control_plane import CHART
from tests.support.gateways import DRAFTGATE, ROOT, write_policy
from tests.support.programs import KUBERNETES
from tests.support.situations import mtp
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


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("redis.enabled=false", "Several replicas need Redis"),
        ("rbac.tune=false,policy.tuning.mode=auto", "it needs rbac.tune"),
        ("engines.defaults.gpu=2", "'gpu'"),
    ],
)
def test_values_that_cannot_work_are_refused(plane, values, words):
    assert words in plane.tool("helm", "template", CHART, "--set", values, check=False).stderr


def test_a_large_number_reaches_vllm_as_it_was_written(plane, tmp_path):
    defaults = {"args": ["--max-model-len", 1000000], "env": {"BYTES": 2000000}}
    values = write_policy(tmp_path, {"engines": {"defaults": defaults}})
    (vllm,) = pod_of(render(plane, "-f", values), "vllm-main")["containers"]
    assert "1000000" in vllm["args"] and {"name": "BYTES", "value": "2000000"} in vllm["env"]


@pytest.mark.parametrize("how", ["--server-side --force-conflicts", "--server-side=false"])
def test_a_kept_setting_that_is_written_into_the_manifest_is_no_longer_the_tuners(plane, how):
    namespace = f"adopted-{len(how)}"

    def kubectl(*args, text=None):
        args = ("--namespace", namespace, *args, "-o", "json", "--show-managed-fields")
        return json.loads(plane.tool("kubectl", *args, text=text).stdout)

    def apply():
        return Deployment.of(kubectl("apply", *how.split(), "-f", "-", text=json.dumps(manifest)))

    kubectl("create", "namespace", namespace)
    manifests = yaml.safe_load_all((MANIFESTS / "engines.yaml").read_text())
    manifest = next(each for each in manifests if each["kind"] == "Deployment")
    patch = json.dumps(apply().patch_with((Step(1.0, mtp(4)),), "draftgate"))
    patching = ("patch", "deployment/vllm-plain", "--field-manager=draftgate", "--patch", patch)
    tuned = Deployment.of(kubectl(*patching))
    assert tuned.history
    manifest["spec"]["template"]["spec"]["containers"][0]["args"] = tuned.vllm.spec["args"]
    adopted = apply()
    assert (adopted.vllm.setting, adopted.history) == (mtp(4), ())


def test_the_kustomize_manifests_are_what_the_chart_renders(plane, tmp_path):
    env = {"PATH": f"{KUBERNETES}:{os.defpath}", "KUBECONFIG": str(plane.admin)}
    subprocess.run([ROOT / "scripts/render-manifests", tmp_path], check=True, env=env)
    rendered = {path.name: path.read_text() for path in tmp_path.iterdir()}
    committed = {path.name: path.read_text() for path in MANIFESTS.iterdir()}
    del committed["kustomization.yaml"]
    assert committed == rendered, "run scripts/render-manifests"


def test_the_policy_of_the_last_releases_manifests_is_still_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("REDIS_PASSWORD", "password")  # it is part of a URL there
    released = yaml.safe_load_all((ROOT / "tests/released/manifests.yaml").read_text())
    resources = {(each["kind"], each["metadata"]["name"]): each for each in released}
    config = load_config(policy_of(resources, tmp_path))
    assert [(each.name, each.discover) for each in config.engines] == [
        (name, True) for name in ("plain", "eagle3", "dflash")
    ]


APPLY = ("kubectl", "apply", "-k", MANIFESTS)
TAKE_OVER = (
    *("helm", "install", "draftgate", CHART, "-f", CHART / "values-from-kustomize.yaml"),
    *("--take-ownership", "--force-conflicts"),
)


@pytest.mark.parametrize("step", [APPLY, TAKE_OVER], ids=["kustomize", "helm"])
def test_what_the_last_release_deployed_is_upgraded_in_place(plane, step, request):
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
    plane.tool(*step, "--namespace", namespace)
    assert deployed() == before and len(before) == 10
    assert "kubernetes:" in kubectl("get", "configmap", "draftgate", "-o", "yaml")
    kubectl("get", "pods", f"--as=system:serviceaccount:{namespace}:draftgate")
