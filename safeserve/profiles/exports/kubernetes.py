"""A Deployment, its Service and the volume for its model."""

import math
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from safeserve.engine.release import Feature
from safeserve.engine.secrets import API_KEY_VARIABLE
from safeserve.engine.values import number
from safeserve.engine.vllm_settings import read_settings
from safeserve.profiles.exports.containers import HUB_CACHE, MODELSCOPE_CACHE, STORE, Container
from safeserve.profiles.exports.service import Service
from safeserve.profiles.exports.text import literal, yaml_file
from safeserve.units import GIB

_GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu"}
_CARD_LABEL = "nvidia.com/gpu.product"
_LONGEST_LABEL = 63
_METRICS_PORT = 9400  # in the pod's own network, so that dcgm-exporter's use of it on the node does not matter
_PROBE_SECONDS = 10
_GENERATION_SECONDS = 20  # vLLM's default. One step of a busy engine must fit in it.
# A download and several attempts; a blip; a dead engine; and a restart by safeserve, which liveness must not cut short.
_START_SECONDS, _UNREADY_SECONDS, _DEAD_SECONDS, _RESTART_SECONDS = 1800, 30, 60, 600
# Allowances for the scheduler, not measurements: the API server and engine, and each worker's libraries and buffers.
_SERVER_GIB, _WORKER_GIB = 4, 4
_CPU_CACHE_GIB = 4  # where nothing says what a server on the CPU takes
# Room for a second revision of the weights during an upgrade, and the size for a model whose weights are not known.
_REVISIONS, _LEAST_VOLUME_GIB, _USUAL_VOLUME_GIB = 2, 10, 100


def _weights_gib(service: Service) -> float:
    """Of one worker; zero if the record does not say."""
    return service.profile.record.budget.get("weights_bytes", 0) / GIB if service.profile.record else 0


def _memory_gib(service: Service) -> int:
    """Host RAM. It is only requested: a limit would have the whole container killed during a kernel build."""
    command, settings, record = service.command, read_settings(service.command, {}), service.profile.record
    each = _WORKER_GIB + (settings.cpu_offload_gb or 0)
    if service.platform == "cpu":
        cache_bytes = settings.kv_cache_bytes or (record.served.kv_cache_bytes if record else None)
        each += _weights_gib(service) + (cache_bytes / GIB if cache_bytes else _CPU_CACHE_GIB)
    offloaded_cache = number(command, "kv-offloading-size", float, 0, 10**6) or 0
    return math.ceil(_SERVER_GIB + service.local_ranks * each + offloaded_cache)


def _volume_gib(service: Service) -> int:
    ranks = read_settings(service.command, {}).tensor_parallel
    ranks *= number(service.command, "pipeline-parallel-size", int) or 1
    weights = (_weights_gib(service) + (read_settings(service.command, {}).cpu_offload_gb or 0)) * ranks
    return max(_LEAST_VOLUME_GIB, math.ceil(_REVISIONS * weights)) if _weights_gib(service) > 0 else _USUAL_VOLUME_GIB


def _is_fitted_to_its_card(service: Service) -> bool:
    """Settings that were pinned or cut for one GPU may fail on another, or waste it."""
    record = service.profile.record
    return bool(record and service.card and (record.changed or read_settings(service.command, {}).kv_cache_bytes))


def _node_selector(service: Service) -> dict[str, str]:
    """A MIG slice has no such label, and AMD's labeller may name a GPU as only its own library knows."""
    card = service.card
    if not (card and _is_fitted_to_its_card(service) and service.platform == "cuda") or "MIG" in card.name:
        return {}
    name = "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", card.name).split())
    return {_CARD_LABEL: name[:_LONGEST_LABEL].strip("_.-")}


def _placement_notes(service: Service) -> Iterator[str]:
    if _node_selector(service):
        yield "# The nodeSelector needs NVIDIA's node labeller. On a time-sliced node, add -SHARED to its value."
    elif _is_fitted_to_its_card(service) and service.platform == "rocm":
        yield "# These settings suit one kind of GPU. Add a nodeSelector on your nodes' amd.com/gpu.device-id."


def _probes(service: Service, port: int) -> dict[str, Any]:
    address = service.address
    check: dict[str, Any] = {
        "httpGet": {"path": "/health", "port": port, "scheme": "HTTPS" if address.certificate else "HTTP"}
    }
    if address.protocol == "grpc" and service.command.release.has(Feature.GRPC_HEALTH):
        check = {"grpc": {"port": port}}
    elif address.protocol == "grpc" or (address.certificate and service.command.text("ssl-cert-reqs") == "2"):
        check = {"tcpSocket": {"port": port}}  # There is no health service, or it demands a client's certificate.
    limits = {
        "startupProbe": _START_SECONDS,
        "readinessProbe": _UNREADY_SECONDS,
        "livenessProbe": _RESTART_SECONDS if service.is_supervised else _DEAD_SECONDS,
    }
    timing = {"periodSeconds": _PROBE_SECONDS, "timeoutSeconds": _PROBE_SECONDS // 2}
    probes = {kind: {**check, **timing, "failureThreshold": limit // _PROBE_SECONDS} for kind, limit in limits.items()}
    if "httpGet" in check and service.command.release.version and service.command.release.has(Feature.GENERATION_CHECK):
        # /health says 200 while the engine hangs. This also fails while it sleeps, so it is not for liveness.
        generating = check["httpGet"] | {"path": f"/health_generate?timeout_s={_GENERATION_SECONDS}"}
        probes["readinessProbe"] |= {"httpGet": generating, "timeoutSeconds": _GENERATION_SECONDS + _PROBE_SECONDS // 2}
    return probes


def _variables(service: Service, metrics_port: int | None) -> Iterator[dict[str, Any]]:
    yield from ({"name": name, "value": literal(value)} for name, value in service.needs.variables.items())
    if metrics_port:
        yield {"name": "SAFESERVE_METRICS", "value": f":{metrics_port}"}
    for name in service.needs.secrets:
        optional = {} if name == API_KEY_VARIABLE else {"optional": True}
        yield {
            "name": name,
            "valueFrom": {"secretKeyRef": {"name": f"{service.name}-secrets", "key": name, **optional}},
        }


def _metrics_port(container: Container) -> int | None:
    free = (port for port in count(_METRICS_PORT) if port not in container.ports)
    return next(free) if container.service.is_supervised else None


def _named_ports(container: Container) -> dict[str, int]:
    return {f"api-{at}" if at else "api": port for at, port in enumerate(container.ports)}


def _pod(container: Container) -> dict[str, Any]:
    service, port, metrics_port = container.service, container.port, _metrics_port(container)
    ports = {**_named_ports(container), "metrics": metrics_port}
    # A secret that exists but is empty would start an open server.
    guarded = ["sh", "-c", literal("; ".join([*service.guards, f'exec {service.program} serve "$@"'])), service.program]
    mounts: list[dict[str, str]] = [
        {"name": "shm", "mountPath": "/dev/shm"},
        {"name": "models", "mountPath": HUB_CACHE, "subPath": "huggingface"},
        *([{"name": "models", "mountPath": MODELSCOPE_CACHE, "subPath": "modelscope"}] * service.uses_modelscope),
        *([{"name": "models", "mountPath": STORE, "subPath": "safeserve"}] if service.is_supervised else []),
    ]
    volumes: list[dict[str, Any]] = [
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        {"name": "models", "persistentVolumeClaim": {"claimName": f"{service.name}-models"}},
    ]
    for at, (target, source) in enumerate(container.mounts.items(), 1):
        mounts.append({"name": f"host-{at}", "mountPath": target})
        volumes.append({"name": f"host-{at}", "hostPath": {"path": source}})
    gpus = {"limits": {_GPU_RESOURCES[service.platform]: service.gpu_count}} if service.gpu_count else {}
    server = {
        "name": "vllm",
        "image": service.image,
        "command": guarded if service.guards else [service.program, "serve"],
        "args": list(map(literal, service.arguments)),
        "env": list(_variables(service, metrics_port)),
        "ports": [{"name": name, "containerPort": number} for name, number in ports.items() if number],
        "resources": {"requests": {"memory": f"{_memory_gib(service)}Gi"}, **gpus},
        **(_probes(service, port) if port else {}),
        "volumeMounts": mounts,
    }
    return {
        "enableServiceLinks": False,  # A Service named vllm would set VLLM_PORT, which vLLM reads.
        "terminationGracePeriodSeconds": service.stop_seconds,
        **({"nodeSelector": selector} if (selector := _node_selector(service)) else {}),
        "containers": [server],
        "volumes": volumes,
    }


def manifest(service: Service) -> str:
    container, labels = Container.of(service, runtime_picks_gpus=True), {"app": service.name}

    def resource(version: str, kind: str, name: str, **spec: Any) -> dict[str, Any]:
        names = {"name": name} | ({"namespace": service.namespace} if service.namespace else {})
        return {"apiVersion": version, "kind": kind, "metadata": names, "spec": spec}

    # They are on the pod, because a Service leaves out a pod while its vLLM is down.
    scraping = {"prometheus.io/scrape": "true", "prometheus.io/port": str(_metrics_port(container))}
    metadata = {"labels": labels} | ({"annotations": scraping} if service.is_supervised else {})
    deployment = resource(
        "apps/v1",
        "Deployment",
        service.name,
        replicas=1,
        strategy={"type": "Recreate"},  # In a rolling update, the new pod would wait for the old one's GPUs for ever.
        progressDeadlineSeconds=_START_SECONDS,
        selector={"matchLabels": labels},
        template={"metadata": metadata, "spec": _pod(container)},
    )
    ports = [{"name": name, "port": port} for name, port in _named_ports(container).items()]
    front = resource("v1", "Service", service.name, selector=labels, ports=ports)
    room = {"requests": {"storage": f"{_volume_gib(service)}Gi"}}
    claim = resource(
        "v1", "PersistentVolumeClaim", f"{service.name}-models", accessModes=["ReadWriteOnce"], resources=room
    )
    notes = list(container.notes)
    notes += ["# The hostPath volumes must exist on the node that runs the pod."] if container.mounts else []
    notes += _placement_notes(service)
    return yaml_file(notes, deployment, *([front] if container.port else []), claim)
