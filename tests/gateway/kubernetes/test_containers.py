"""How vLLM is run, as the pod specs that people write say it."""

import json

import pytest

from engines.launch import flags
from gateway.kubernetes.containers import VllmContainer
from gateway.kubernetes.objects import manager_of
from gateway.tuning.changes.records import Deployment
from gateway.tuning.journal import Step
from policies.settings import Setting
from tests.support.situations import PLAIN, mtp

MODEL = "Qwen/Qwen3-8B"
MTP = '{"method": "mtp", "num_speculative_tokens": 2}'
SERVE = ["vllm", "serve"]
SECRET = {"name": "SPEC", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
SCRIPT = f"""
# vllm serve is started below
export HF_HOME=/models
exec vllm serve ${{MODEL}} \\
  --port 8000 \\
  --speculative-config '{MTP}'
"""


def container(**fields):
    env = [{"name": "MODEL", "value": MODEL}, {"name": "CONFIG", "value": MTP}, SECRET]
    sidecar = {"name": "vllm-proxy", "image": "proxy", "args": ["--port=8000"]}
    own = {"name": "main", "env": env, "resources": {"limits": {"amd.com/gpu": "2"}}} | fields
    return VllmContainer.of({"containers": [sidecar, own]})


LISTED = [
    {"command": SERVE, "args": [MODEL, "--speculative-config", MTP]},
    {"command": [*SERVE, MODEL, f"--speculative_config={MTP}"]},
    {"command": [*SERVE, MODEL, "-sc"], "args": [MTP]},
    {"args": ["--model", MODEL, "--spec-method", "mtp", "--spec-tokens", "2"]},
    {"args": ["$(MODEL)", "--speculative-config", "$(CONFIG)"]},
    {
        "command": ["python3", "-m", "vllm.entrypoints.openai.api_server"],
        "args": [
            *(f"--model={MODEL}", "--speculative-config.method", "mtp"),
            "--speculative-config.num_speculative_tokens=2",
        ],
    },
]


@pytest.mark.parametrize("fields", [*LISTED, {"command": ["/bin/bash", "-c"], "args": [SCRIPT]}])
def test_the_model_the_setting_and_the_gpus_are_read(fields):
    vllm = container(**fields)
    assert (vllm.served_models, vllm.setting, vllm.gpus) == ((MODEL,), mtp(2), 2)
    assert bool(vllm.obstacle) == (fields not in LISTED)


@pytest.mark.parametrize("fields", LISTED)
@pytest.mark.parametrize("setting", [PLAIN, Setting("eagle3", 3, "a/b")])
def test_another_setting_replaces_it_and_nothing_else(fields, setting):
    vllm = container(**fields | {"args": [*fields.get("args", ()), "--max-num-seqs=8"]})
    changed = VllmContainer(vllm.spec | vllm.with_setting(setting))
    assert (changed.setting, changed.models, changed.batch_limit) == (setting, (MODEL,), 8)


@pytest.mark.parametrize(
    "fields",
    [
        {"args": [MODEL, "--speculative-config", "$(SPEC)"]},
        {"args": [MODEL, "--speculative-config", "[1]"]},
        {"args": [MODEL, "--speculative-config", '{"num_speculative_tokens": "many"}']},
        {"args": [MODEL, "--speculative-config", "[" * 5000]},
        {"args": [MODEL, "--config", "/etc/vllm.yaml"]},
        {"command": ["sh", "-c", f"vllm serve {MODEL} --port 1 $EXTRA"]},
        {"command": ["sh", "-c", "vllm serve 'unclosed"]},
        {"command": ["/start.sh"]},
        {"command": ["/start.sh"], "args": ["--gpus", "2"]},
        {},
    ],
)
def test_a_setting_that_the_spec_hides_is_unknown_and_not_taken_for_plain(fields):
    vllm = container(**fields)
    assert vllm.setting is None and vllm.obstacle


def test_a_live_engine_gets_the_capture_schedule_of_its_new_longest_length():
    plugin = "--scheduler-cls=engines.plugin.scheduler.LiveLengthScheduler"
    vllm = container(args=[MODEL, plugin, "--max-num-seqs=64", "--enable-per-request-metrics"])
    for length in (7, 2):
        setting = Setting("mtp", length, live=True)
        vllm = VllmContainer(vllm.spec | vllm.with_setting(setting))
        given = flags.parse(vllm.spec["args"])
        assert (vllm.setting, vllm.batch_limit) == (setting, 64)
        assert given["--max-num-seqs"] == [str(64 + length)]
        assert given["--per-request-spec-decode-metrics"] == ["summary"]


def test_a_rollback_keeps_the_flags_that_a_person_has_added_since():
    def patched(resource, patch):
        (old,), (new,) = (e["spec"]["template"]["spec"]["containers"] for e in (resource, patch))
        spec = {"template": {"spec": {"containers": [old | new]}}}
        return {"metadata": resource["metadata"] | patch.get("metadata", {}), "spec": spec}

    own = {"name": "vllm", "command": SERVE, "args": [MODEL, f"--speculative-config={MTP}"]}
    written = {"metadata": {"generation": 1}, "spec": {"template": {"spec": {"containers": [own]}}}}
    tuned = patched(written, Deployment.of(written).patch_with((Step(1.0, mtp(5)),), "gateway"))
    assert Deployment.of(tuned).tuned.declared == mtp(2)
    assert patched(tuned, Deployment.of(tuned).patch_with((), "gateway"))["spec"] == written["spec"]

    edited = json.loads(json.dumps(tuned))
    edited["spec"]["template"]["spec"]["containers"][0]["args"].insert(1, "--max-num-seqs=8")
    back = Deployment.of(patched(edited, Deployment.of(edited).patch_with((), "gateway")))
    assert (back.vllm.setting, back.vllm.batch_limit) == (mtp(2), 8)


@pytest.mark.parametrize(
    ("metadata", "manager"),
    [
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}}, "Flux"),
        ({"labels": {"helm.toolkit.fluxcd.io/name": "vllm"}}, "Flux"),
        ({"managedFields": [{"manager": "argocd-controller"}]}, "Argo CD"),
        ({"ownerReferences": [{"kind": "Service", "name": "a", "controller": True}]}, "Service a"),
        ({"labels": {"app.kubernetes.io/managed-by": "Helm"}}, None),
    ],
)
def test_the_program_that_would_undo_a_change_is_recognized(metadata, manager):
    assert manager_of({"metadata": metadata}) == manager
