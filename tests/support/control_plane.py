"""A real kube-apiserver, etcd, and the controllers of Deployments and quotas, on loopback."""

import base64
import json
import os
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx

from engines.launch.process import free_port
from tests.support.gateways import ROOT
from tests.support.programs import KUBERNETES, require
from tests.support.waiting import wait_for

CHART = ROOT / "deploy/helm"


class ControlPlane:
    def __init__(self, folder: Path):
        self.folder, self.token = folder, secrets.token_hex(16)
        self.url = f"https://127.0.0.1:{free_port()}"
        self.authority = folder / "apiserver.crt"
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._processes = {}

    def start(self):
        peer = f"http://127.0.0.1:{free_port()}"
        self._run(
            "etcd",
            *(f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={self._etcd}", f"--advertise-client-urls={self._etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        key = [
            require(KUBERNETES / "openssl"),
            "genrsa",
            "-out",
            self.folder / "accounts.key",
            "2048",
        ]
        subprocess.run(key, check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.start_api_server()
        self.admin = self.write_kubeconfig(self.folder / "admin.kubeconfig", self.token)
        self._run(
            "kube-controller-manager",
            *(f"--kubeconfig={self.admin}", "--leader-elect=false", "--secure-port=0"),
            "--controllers=deployment-controller,replicaset-controller,resourcequota-controller",
        )

    def start_api_server(self):
        key = self.folder / "accounts.key"
        self._run(
            "kube-apiserver",
            *(f"--etcd-servers={self._etcd}", f"--secure-port={self.url.rpartition(':')[2]}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/16"),
            *(f"--cert-dir={self.folder}", f"--token-auth-file={self.folder}/tokens.csv"),
            *("--authorization-mode=RBAC", "--disable-admission-plugins=ServiceAccount"),
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://127.0.0.1",
            "--min-request-timeout=2",  # so that watches expire in every test
        )
        wait_for(self._is_ready, 110)

    def stop_api_server(self):
        self._stop("kube-apiserver")

    def stop(self):
        for name in list(self._processes):
            self._stop(name)

    def client(self, kind=httpx.Client):
        """An administrator's."""
        context = ssl.create_default_context(cafile=self.authority)
        headers = {"authorization": f"Bearer {self.token}"}
        return kind(base_url=self.url, headers=headers, verify=context, trust_env=False, timeout=30)

    def write_kubeconfig(self, path, token, namespace="default"):
        authority = base64.b64encode(self.authority.read_bytes()).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        contents = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path.write_text(json.dumps(contents))
        path.chmod(0o600)
        return path

    def tool(self, name, *args, check=True, text=None):
        """Runs helm or kubectl as the administrator of this API server."""
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "KUBECONFIG": str(self.admin)}
        command = [require(KUBERNETES / name), "--kubeconfig", self.admin, *args]
        done = subprocess.run(command, env=env, input=text, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr + done.stdout
        return done

    def _run(self, name, *args):
        with (self.folder / f"{name}.log").open("ab") as log:
            command = [require(KUBERNETES / name), *args]
            self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log, env={})

    def _stop(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-2000:]
        try:
            with self.client() as client:
                return client.get("/readyz").status_code == 200
        except (OSError, httpx.TransportError):
            return False
