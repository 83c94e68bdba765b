"""A profile as a command or manifest for plain vLLM. Text stays text, and a secret is only ever referred to."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import yaml

from safeserve.engine.command import Command, config_words
from safeserve.engine.fixed_flags import read_address, read_fixed_flags
from safeserve.engine.knobs import read_knobs
from safeserve.engine.release import Release
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.errors import UsageError
from safeserve.files import DESCRIPTOR_PATH
from safeserve.profiles.document import Needs, local_paths, settings_of
from safeserve.profiles.store import Profile

_HUB_CACHE = "/root/.cache/huggingface"


@dataclass(frozen=True)
class _Server:
    command: Command
    needs: Needs
    image: str

    @property
    def arguments(self) -> list[str]:
        config = settings_of(self.command)
        model = config.pop("model", None)
        return [*([str(model)] if model else []), *config_words(config)]

    @property
    def gpus(self) -> int:
        options = read_fixed_flags(self.command, {})
        return read_knobs(self.command, {}).tensor_parallel * options.pipeline_parallel * options.data_parallel

    @property
    def paths(self) -> list[str]:
        """Those to mount. The container has a root and descriptors of its own."""
        return [path for path in local_paths(self.command) if path != "/" and not re.match(DESCRIPTOR_PATH, path)]

    def in_container(self) -> "tuple[_Server, str, int]":
        """It must listen on the container's own interfaces; the user's host decides where the port is published."""
        address = read_address(self.command)
        if address.unix_socket:
            raise UsageError("the profile listens on a Unix socket; replace `uds` with `port` to run it in a container")
        host = "127.0.0.1" if address.host == "localhost" else address.host
        inside = replace(self, command=self.command.changed({"host": "0.0.0.0"} if host else {}))
        return inside, host, address.port


def _guards(needs: Needs) -> list[str]:
    return [f': "${{{name}:?set {name} to start this server}}"' for name in needs.secrets]


def _script(needs: Needs, lines: list[str]) -> str:
    return "\n".join([*_guards(needs), " \\\n  ".join(lines)]) + "\n"


def _by_flag(words: list[str]) -> list[str]:
    lines: list[list[str]] = [[]]
    for word in words:
        lines += [[]] if word.startswith("--") else []
        lines[-1].append(word)
    return [shlex.join(line) for line in lines if line]


def _shell(server: _Server) -> str:
    variables = [f"{name}={value}" for name, value in server.needs.variables.items()]
    start = shlex.join(["exec", *(["env", *variables] if variables else []), "vllm", "serve"])
    return _script(server.needs, [start, *_by_flag(server.arguments), '"$@"'])


def _docker(server: _Server) -> str:
    server, host, port = server.in_container()
    published = f"[{host}]:" if ":" in host else f"{host}:" if host else ""
    options = ["--publish", f"{published}{port}:{port}"]
    for path in server.paths:  # `--mount` takes CSV, so a path may hold commas and colons.
        source, target = (f'"{key}={path.replace(chr(34), chr(34) * 2)}"' for key in ("source", "target"))
        options += ["--mount", f"type=bind,{source},{target}"]
    for variable in (*(f"{name}={value}" for name, value in server.needs.variables.items()), *server.needs.secrets):
        options += ["--env", variable]
    start = f'exec docker run --rm --gpus all --ipc host --volume "${{HF_HOME:-$HOME/.cache/huggingface}}:{_HUB_CACHE}"'
    image = shlex.join(["--entrypoint", "vllm", server.image, "serve"])
    return _script(server.needs, [start, *_by_flag(options), image, *_by_flag(server.arguments), '"$@"'])


def _literal(text: str) -> str:
    """Compose and Kubernetes both expand `$`, and both read `$$` as the character itself."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes any text that some YAML parser might read as a number, a date or a boolean."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"(--)?[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _yaml(*documents: dict[str, Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**31)


def _compose(server: _Server) -> str:
    server, host, port = server.in_container()
    environment = {name: _literal(value) for name, value in server.needs.variables.items()}
    environment |= {name: f"${{{name}:?set {name} to start this server}}" for name in server.needs.secrets}
    mounts = [{"type": "bind", "source": _literal(path), "target": _literal(path)} for path in server.paths]
    devices = [{"driver": "nvidia", "count": server.gpus, "capabilities": ["gpu"]}]
    service = {
        "image": server.image,
        "entrypoint": ["vllm", "serve"],
        "command": list(map(_literal, server.arguments)),
        "environment": environment,
        "ports": [{"target": port, "published": str(port)} | ({"host_ip": host} if host else {})],
        "volumes": [f"models:{_HUB_CACHE}", *mounts],
        "ipc": "host",
        "deploy": {"resources": {"reservations": {"devices": devices}}},
    }
    return _yaml({"services": {"vllm": service}, "volumes": {"models": {}}})


def _kubernetes(server: _Server) -> str:
    server, _, port = server.in_container()
    variables: list[dict[str, Any]] = [{"name": k, "value": _literal(v)} for k, v in server.needs.variables.items()]
    for name in server.needs.secrets:
        variables.append({"name": name, "valueFrom": {"secretKeyRef": {"name": "vllm-secrets", "key": name}}})
    # A secret that exists but is empty would start an open server.
    guarded = ["sh", "-c", _literal("; ".join([*_guards(server.needs), 'exec vllm serve "$@"'])), "vllm"]
    scheme = "HTTPS" if read_address(server.command).certificate else "HTTP"
    mounts = {"shm": "/dev/shm"} | {f"host-{number}": path for number, path in enumerate(server.paths, 1)}
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items() if name != "shm"]

    def probe(failures: int) -> dict[str, Any]:
        check = {"path": "/health", "port": port, "scheme": scheme}
        return {"httpGet": check, "periodSeconds": 10, "failureThreshold": failures}

    container = {
        "name": "vllm",
        "image": server.image,
        "command": guarded if API_KEY_VARIABLE in server.needs.secrets else ["vllm", "serve"],
        "args": list(map(_literal, server.arguments)),
        "env": variables,
        "ports": [{"containerPort": port}],
        "resources": {"limits": {"nvidia.com/gpu": server.gpus}},
        "startupProbe": probe(180),
        "readinessProbe": probe(3),
        "livenessProbe": probe(6),
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    pod = {
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which vLLM reads.
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *volumes],
    }
    template = {"metadata": {"labels": {"app": "vllm"}}, "spec": pod}
    spec = {"replicas": 1, "selector": {"matchLabels": {"app": "vllm"}}, "template": template}
    service = {"selector": {"app": "vllm"}, "ports": [{"port": port}]}
    return _yaml(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "vllm"}, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "vllm"}, "spec": service},
    )


FORMATS: dict[str, Callable[[_Server], str]] = {
    "shell": _shell,
    "docker": _docker,
    "compose": _compose,
    "kubernetes": _kubernetes,
}


def export(profile: Profile, target: str) -> tuple[str, Needs]:
    release = Release.parse(profile.record.fingerprint.vllm_version if profile.record else None)
    command = Command.parse([], release, profile.config)
    # A file that someone wrote or edited may hold secrets of its own.
    stated, found = profile.needs, Needs.of(command, {})
    secrets, flags = (
        tuple(dict.fromkeys(both)) for both in (stated.secrets + found.secrets, stated.flags + found.flags)
    )
    needs = Needs(stated.variables, secrets, flags)
    tag = f"v{release.version.partition('+')[0]}" if release.version and "dev" not in release.version else "latest"
    heading = ["#!/bin/sh"] if target in ("shell", "docker") else []
    heading += Needs(flags=flags).header()
    return "\n".join([*heading, FORMATS[target](_Server(command, needs, f"vllm/vllm-openai:{tag}"))]), needs
