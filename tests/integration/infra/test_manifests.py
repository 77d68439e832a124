"""Static validation of the Compose and Kubernetes manifests. No container is started."""

import json
import re
import shlex
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml
from packaging.version import Version

from tests.helpers.harness import ROOT, find_installed, skip_unless

INFRA = ROOT / "infra"
MANIFESTS_BY_FILE = {
    file.name: list(yaml.safe_load_all(file.read_text())) for file in INFRA.glob("kuberay/*.yaml")
}
MANIFESTS = [manifest for manifests in MANIFESTS_BY_FILE.values() for manifest in manifests]
(CLUSTER,) = (manifest for manifest in MANIFESTS if manifest["kind"] == "RayCluster")
GROUPS = [CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"]]
KUBERNETES_VERSION = kubernetes_validate.utils.latest_version()


def iter_pod_specs(manifests):
    for manifest in manifests:
        for owner in GROUPS if manifest is CLUSTER else [manifest.get("spec", {})]:
            if "template" in owner:
                yield owner["template"]["spec"]


def read_documented_commands(page, heading):
    section = (ROOT / "docs" / page).read_text().partition(f"\n## {heading}\n")[2]
    block = section.partition("```sh\n")[2].partition("```")[0]
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def simulate_commands(page, heading, directory):
    """Run the manual's commands with `kubectl` simulated, and return the namespace's objects."""
    created = []
    for args in read_documented_commands(page, heading):
        if "kubectl" not in args:
            subprocess.run(" ".join(args), shell=True, check=True, cwd=directory)
            continue
        match args[args.index("kubectl") + 1 :]:
            case ["apply", *options]:
                for path in (ROOT / option for option in options[1::2]):
                    files = path.iterdir() if path.is_dir() else [path]
                    created += [
                        manifest for file in files for manifest in MANIFESTS_BY_FILE[file.name]
                    ]
            case ["create", "secret", "generic", name, option]:
                file = option.removeprefix("--from-env-file=")
                text = (
                    subprocess.check_output([ROOT / args[0]], text=True)
                    if file == "/dev/stdin"
                    else (directory / file).read_text()
                )
                data = dict(line.split("=", 1) for line in text.splitlines())
                created.append({"kind": "Secret", "metadata": {"name": name}, "data": data})
            case ["create", "configmap", name, *options]:
                data = dict(option.split("=", 2)[1:] for option in options)
                created.append({"kind": "ConfigMap", "metadata": {"name": name}, "data": data})
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in created}


def resolve_env_vars(container, objects):
    """Resolve environment variables as the kubelet does. A missing source or key is an error."""
    env_vars = {}
    for source in container.get("envFrom", []):
        ((kind, reference),) = source.items()
        kind = {"configMapRef": "ConfigMap", "secretRef": "Secret"}[kind]
        env_vars |= objects[kind, reference["name"]]["data"]
    for variable in container.get("env", []):
        if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
            env_vars[variable["name"]] = objects["Secret", secret["name"]]["data"][secret["key"]]
        else:
            env_vars[variable["name"]] = variable["value"]
    return env_vars


@pytest.fixture(params=[("clusters.md", "KubeRay"), ("cloud.md", "On KubeRay")], ids=str)
def namespace(request, tmp_path):
    (tmp_path / "infra").symlink_to(INFRA)
    return simulate_commands(*request.param, tmp_path)


def test_every_pod_resolves_its_account_env_vars_and_volumes(namespace):
    pods = list(iter_pod_specs(namespace.values()))
    assert len(pods) >= 3
    for pod in pods:
        # Kubernetes would set S3_PORT and MLFLOW_PORT to URLs, which breaks both servers.
        assert pod["enableServiceLinks"] is False
        if account := pod.get("serviceAccountName"):
            assert ("ServiceAccount", account) in namespace
        (container,) = pod["containers"]
        env_vars = resolve_env_vars(container, namespace)
        if container["image"] != "ipd-sweep":
            continue
        required = {"SWEEP_STORE", "SWEEP_STUDY_DB", "PGPASSWORD", "MLFLOW_TRACKING_PASSWORD"}
        assert required <= env_vars.keys()
        role_overrides = {"AWS_ACCESS_KEY_ID", "AWS_EC2_METADATA_DISABLED", "AWS_ENDPOINT_URL"}
        assert role_overrides & env_vars.keys() == (
            role_overrides if ("StatefulSet", "s3") in namespace else set()
        )
        if ca_path := re.search("sslrootcert=([^&]+)", env_vars["SWEEP_STUDY_DB"]):
            (volume,), (mount,) = pod["volumes"], container["volumeMounts"]
            (file,) = namespace["ConfigMap", volume["configMap"]["name"]]["data"]
            assert ca_path[1] == f"{mount['mountPath']}/{file}"


def test_cluster_satisfies_the_kuberay_operator(namespace):
    """The rules are from the operator's validation.go, pod.go and raycluster_controller.go."""
    name, spec = CLUSTER["metadata"]["name"], CLUSTER["spec"]
    assert (CLUSTER["apiVersion"], spec["authOptions"]) == ("ray.io/v1", {"mode": "token"})
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?", name)
    # Each Ray container reads this key. The operator creates the Secret only if it is absent.
    default_secret = {"data": {"auth_token": "random"}}
    assert "auth_token" in namespace.get(("Secret", name), default_secret)["data"]
    assert {("Role", name), ("RoleBinding", name), ("Service", f"{name}-head-svc")}.isdisjoint(
        namespace
    )
    assert Version(spec["rayVersion"]) >= Version("2.52")  # the first with token authentication
    assert f"ray=={spec['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert spec["enableInTreeAutoscaling"] and spec["autoscalerOptions"]["version"] == "v2"
    operator_env_vars = {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_enable_autoscaler_v2"}
    for group, pod in zip(GROUPS, iter_pod_specs([CLUSTER]), strict=True):
        container = pod["containers"][0]  # the operator overwrites this container's command
        assert pod["restartPolicy"] == "Never" and container.keys().isdisjoint({"command", "args"})
        assert operator_env_vars.isdisjoint(resolve_env_vars(container, namespace))
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
    for group in spec["workerGroupSpecs"]:
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]


def test_compose_is_valid_and_publishes_only_on_loopback(tmp_path):
    compose = skip_unless(find_installed("docker-compose"), "docker-compose (`make servers`)")
    shutil.copy(INFRA / "compose.yaml", tmp_path)
    (tmp_path / ".env").write_bytes(subprocess.check_output([INFRA / "secrets.sh"]))
    command = [compose, "--profile", "gpu", "config", "--format", "json"]
    services = json.loads(
        subprocess.check_output(command, cwd=tmp_path, env={"AWS_ACCESS_KEY_ID": "from-shell"})
    )["services"]
    assert {
        port["host_ip"] for service in services.values() for port in service.get("ports", [])
    } == {"127.0.0.1"}
    (key,) = {
        services[name]["environment"]["AWS_ACCESS_KEY_ID"]
        for name in ("s3", "head", "gpu-worker", "mlflow")
    }
    assert len(key) == 40
    assert [name for name, service in services.items() if "build" in service] == ["mlflow"]


def test_manifests_and_ray_pods_match_the_kubernetes_schema():
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        for group in GROUPS
    ]
    for manifest in [*(manifest for manifest in MANIFESTS if manifest is not CLUSTER), *pods]:
        kubernetes_validate.validate(manifest, KUBERNETES_VERSION, strict=True)
    pods[0]["spec"] = pods[0]["spec"] | {"container": []}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pods[0], KUBERNETES_VERSION, strict=True)


def test_ray_autoscaler_scales_gpu_workers_from_zero():
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    deployed = CLUSTER | {"metadata": {"name": "ipd-sweep", "namespace": "default"}}
    node_types = _derive_autoscaling_config_from_ray_cr(deployed)["available_node_types"]
    gpu_type = node_types["gpu"]
    assert gpu_type["resources"]["GPU"] == 1
    assert (gpu_type["min_workers"], gpu_type["max_workers"]) == (0, 8)
    assert node_types["headgroup"]["resources"]["CPU"] == 0
