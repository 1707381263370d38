"""Runs a rendered pod's own command, environment and files as a local process."""

import asyncio
import base64
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2

from tests.support.mesh import eventually
from tests.support.servers import free_port


class Node:
    """Stands in for the kubelet. `addresses` replaces the Services' names, and `secrets` holds the Secrets.

    `images` gives an image's own environment, by its name.
    """

    def __init__(self, folder, secrets):
        self.folder, self.secrets = folder, secrets
        self.addresses, self.images, self.pods = {}, {}, []

    def pod(self, release, component, kind="Deployment"):
        for (found, name), secret in release.objects.items():
            if found == "Secret":
                data = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
                self.secrets[name] = data | self.secrets.get(name, {})
        self.pods.append(Pod(self, release, release.pod(component, kind)["spec"]))
        return self.pods[-1]

    def close(self):
        for pod in self.pods:
            if pod.process:
                pod.process.kill()
                pod.process.wait()


class Pod:
    def __init__(self, node, release, spec):
        self._node, self._release, self._spec = node, release, spec
        [self._container] = spec["containers"]
        self.root = node.folder / f"{self._container['name']}-{len(node.pods)}"
        self.grpc, self.http = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.process = None

    def _local(self, text):
        listeners = {"0.0.0.0:50051": self.grpc, "0.0.0.0:8080": self.http, "127.0.0.1:8080": self.http}
        for address, local in (self._node.addresses | listeners).items():
            text = text.replace(address, local)
        return re.sub(r'(^|[ "])/(config|data|tls)\b', rf"\1{self.root}/\2", text)

    def _files(self, volume):
        if "configMap" in volume:
            files = self._release.objects["ConfigMap", volume["configMap"]["name"]]["data"]
            return {name: self._local(text) for name, text in files.items()}
        return self._node.secrets[volume["secret"]["secretName"]] if "secret" in volume else {}

    def _command(self, words):
        return [str(Path(sys.executable).with_name(words[0])), *map(self._local, words[1:])]

    def start(self):
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", [])}
        self.root.mkdir()
        for mount in self._container.get("volumeMounts", []):
            (folder := self.root / mount["mountPath"].lstrip("/")).mkdir()
            for name, text in self._files(volumes[mount["name"]]).items():
                (folder / name).write_text(text)
        env = {"PATH": os.defpath, **self._node.images.get(self._container["image"], {})}
        for variable in self._container["env"]:
            source = variable.get("valueFrom", {}).get("secretKeyRef")
            value = self._node.secrets[source["name"]][source["key"]] if source else self._local(variable["value"])
            env[variable["name"]] = value
        with (self.root / "log").open("w") as log:
            command = self._command(self._container["command"])
            self.process = subprocess.Popen(
                command, cwd=self.root, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    @property
    def log(self):
        return (self.root / "log").read_text()

    async def _passes(self, probe):
        assert self.process.poll() is None, self.log
        if "exec" in probe:
            command = self._command(probe["exec"]["command"])
            return (await asyncio.to_thread(subprocess.run, command, capture_output=True)).returncode == 0
        await asyncio.sleep(0.1)
        with suppress(httpx2.TransportError):
            async with httpx2.AsyncClient(verify=False) as client:
                get = probe["httpGet"]
                return (await client.get(f"{get['scheme'].lower()}://{self.http}{get['path']}")).is_success
        return False

    async def ready(self):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            await eventually(lambda probe=probe: self._passes(self._container[probe]), 150)

    async def completed(self):
        code = await asyncio.to_thread(self.process.wait, self._spec.get("terminationGracePeriodSeconds", 120))
        assert code == 0, self.log
        return self.log

    async def stop(self):
        self.process.terminate()
        await self.completed()
