"""What can be checked of the images without building them, which docker/check.sh does."""

import json
import re
from pathlib import Path

import yaml
from typer.main import get_command

from warptune.cli import app
from warptune_service.settings import Settings

DOCKER = Path(__file__).parents[2] / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
COMPOSE = (DOCKER / "compose.yaml").read_text()
STAGES = {text.split()[2]: text for text in re.split(r"^FROM ", DOCKERFILE, flags=re.MULTILINE)[1:]}


def test_copied_paths_exist_and_are_not_ignored():
    allowed = (DOCKER / "Dockerfile.dockerignore").read_text().split()
    copied = [
        path
        for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE)
        for path in line.split()
    ]
    assert len(copied) == 12
    assert all((DOCKER.parent / path).exists() and f"!{path}" in allowed for path in copied)


def test_each_image_runs_a_real_command_unprivileged_with_a_health_check():
    assert "\nUSER 10001\n" in STAGES["runtime"]
    for target in ("server", "worker"):
        stage = STAGES[target]
        assert stage.startswith("runtime ") and "USER" not in stage
        assert f'"warptune_service.health", "{target}"' in stage
        name, *options = json.loads(re.search(r"^CMD (.*)$", stage, re.MULTILINE)[1])
        parameters = get_command(app).commands[name].params
        assert set(options) <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}


def test_the_worker_with_pytorch_is_unprivileged_too():
    stage = STAGES["worker-torch"]
    assert stage.startswith("worker ") and re.findall(r"^USER (.*)", stage, re.MULTILINE)[-1] == "10001"


def test_the_serving_image_has_the_runtime_and_a_compiler_only_with_pytorch():
    assert set(re.findall(r"^COPY (\w+) ", STAGES["build-serving"], re.MULTILINE)) == {"schemas", "runtime"}
    stage = STAGES["serving"]
    assert stage.startswith("python:") and "\nUSER 10001\n" in stage
    before, with_pytorch, after = re.split(r'ARG EXTRAS=\n.*\nRUN if \[ -n "\$EXTRAS" \]; then|\bfi\n', stage)
    assert "g++" in with_pytorch and "apt-get" not in before + after
    assert re.findall(r"--from=(\S+)", stage) == ["build-serving"]


def test_every_variable_is_a_setting():
    known = {*map(str.upper, Settings.model_fields), "SERVER", "TOKEN"}
    assert set(re.findall(r"(?<!\$\{)WARPTUNE_(\w+)", DOCKERFILE + COMPOSE)) <= known


def test_workers_get_gpus_and_no_database():
    services = yaml.safe_load(COMPOSE)["services"]
    assert {services[name]["build"]["target"] for name in ("server", "worker")} <= STAGES.keys()
    worker = services["worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert set(worker["environment"]) == {"WARPTUNE_SERVER", "WARPTUNE_TOKEN", "WARPTUNE_ALLOW_HTTP"}
    assert not set(worker.get("networks", ["default"])) & set(services["database"]["networks"])
