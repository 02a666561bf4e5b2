"""The files in deploy/, checked with whichever tools are installed. None of this contacts a platform."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from rollmill.cluster.metrics import COUNTERS, GAUGES
from tests.cluster.lab import sh

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
NOBODY = 65534


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def closed(schema):
    """As Kubernetes does in strict mode, refuse fields that the schema does not name."""
    if isinstance(schema, dict):
        schema = {name: closed(value) for name, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


def test_the_rayjob_fits_kuberays_definition():
    if not (path := os.environ.get("KUBERAY_RAYJOB_CRD")):
        pytest.skip("set KUBERAY_RAYJOB_CRD to KubeRay's ray-operator/config/crd/bases/ray.io_rayjobs.yaml")
    versions = yaml.load(Path(path).read_text(), yaml.CSafeLoader)["spec"]["versions"]
    [schema] = [closed(version["schema"]["openAPIV3Schema"]) for version in versions if version["name"] == "v1"]
    validator, job = jsonschema.Draft4Validator(schema), read("rayjob.yaml")
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["authOption"] = {}
    assert not validator.is_valid(job)


def test_the_whole_entrypoint_reaches_ray_through_kuberays_shell():
    entrypoint = read("rayjob.yaml")["spec"]["entrypoint"].replace("rollmill run", "true && rollmill run")
    words = sh("bash", "-c", f"printf '%s\\n' {entrypoint} ;").splitlines()
    assert words[:2] == ["sh", "-c"] and words[2].startswith("true && rollmill run /sweep/sweep.yaml --out")


def test_every_node_type_names_an_image():
    assert all("ImageId" in node["node_config"] for node in read("ray-cluster.yaml")["available_node_types"].values())


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    jsonschema.validate(read("ray-cluster.yaml"), schema)


def test_the_shell_passes_shellcheck():
    sh(tool("shellcheck"), DEPLOY / "slurm.sh")
    commands = [line for name, lines in read("ray-cluster.yaml").items() if name.endswith("commands") for line in lines]
    sh(tool("shellcheck"), "--shell=bash", "--severity=warning", "-", input="\n".join(commands))


def test_compose_needs_a_token_and_publishes_only_on_loopback():
    command = [tool("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    assert "RAY_AUTH_TOKEN" in subprocess.run(command, env={}, capture_output=True, text=True).stderr
    services = json.loads(sh(*command, env={"RAY_AUTH_TOKEN": "t"}))["services"]
    assert {port["host_ip"] for port in services["head"]["ports"]} == {"127.0.0.1"}
    assert all(service["environment"]["RAY_AUTH_MODE"] == "token" for service in services.values())


def test_the_dashboard_shows_exactly_the_metrics_that_there_are():
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set(re.findall(r"ray_rollmill_(\w+)", queries)) == {*GAUGES, *(f"{name}_total" for name in COUNTERS)}


@pytest.mark.timeout(1200)
def test_the_images_install_steps_give_a_command_that_runs_without_root():
    if not (python := os.environ.get("ROLLMILL_TEST_IMAGE")):
        pytest.skip("downloads packages; set ROLLMILL_TEST_IMAGE to a Python 3.11 that any user may run")
    recipe = (DEPLOY / "Dockerfile").read_text()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        root = Path(name)
        root.chmod(0o755)
        (root / "src").mkdir()
        for line in re.findall(r"^COPY (.*)", recipe, re.M):
            *sources, target = line.split()
            sh("cp", "-r", *sources, f"{root}{target}", cwd=ROOT)
        sh(sys.executable, "-m", "venv", root / "tools")
        sh(python, "-m", "venv", "--without-pip", root / "venv")
        [extras], [install] = re.findall(r"^ARG EXTRAS=(.*)", recipe, re.M), re.findall(r"^RUN pip (.*)", recipe, re.M)
        pip = f"{root}/tools/bin/pip --python {root}/venv/bin/python {install.replace('/src', f'{root}/src')}"
        sh("sh", "-c", pip, env=os.environ | {"EXTRAS": extras})
        shutil.rmtree(root / "src")

        (home := root / "home").mkdir()
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        home.chmod(0o777)
        options = {"cwd": home, "env": {"HOME": str(home), "PATH": f"{root}/venv/bin:/usr/bin:/bin"}} | user
        sh("sh", "-c", re.findall(r"^RUN (mkdir.*)", recipe, re.M)[0], **options)
        assert "simulated" in sh("rollmill", "demo", **options).lower()
