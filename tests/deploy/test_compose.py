"""docker-compose.yml and its images, as far as they can be checked without a Docker engine."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from bench.envoy import SHIPPED_CONFIG
from evenstream_backend.settings import BackendSettings
from evenstream_cli.flags import variable_name
from evenstream_gateway.settings import GatewaySettings
from tests.deploy.images import ROOT, final_stage, only_the_gateways_libraries
from tests.support.programs import require_program
from tests.support.servers import PROGRAM, Process, free_port, run_program


def read_services(*flags, **variables):
    """The services as Compose itself reads them, for a user who has set a key and a small context."""
    command = [require_program("docker-compose"), "--env-file", os.devnull, *flags, "config"]
    env = os.environ | {"EVENSTREAM_API_KEY": "compose-key", "EVENSTREAM_MAX_CONTEXT": "256", "HF_TOKEN": ""}
    return yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=env | variables))["services"]


@pytest.fixture(scope="module")
def services():
    return read_services()


@pytest.fixture(scope="module")
def cluster():
    return read_services("--profile", "cluster", BACKEND_HOST="envoy")


def environment_of(service):
    image = dict(line.split("=", 1) for line in final_stage(service["build"]["dockerfile"], "ENV"))
    return image | service["environment"]


def test_each_image_runs_the_program_without_root(services):
    for service in services.values():
        dockerfile = service["build"]["dockerfile"]
        assert json.loads(*final_stage(dockerfile, "ENTRYPOINT")) == ["evenstream"]
        assert int(*final_stage(dockerfile, "USER")) > 0


def test_addresses_and_the_volume_match_the_settings(services):
    gateway, backend = services["gateway"], services["backend"]
    port, grpc_port = GatewaySettings().port, BackendSettings().grpc_port
    assert [(each["host_ip"], each["target"]) for each in gateway["ports"]] == [("127.0.0.1", port)]
    assert [(each["host_ip"], each["target"]) for each in backend["ports"]] == [("127.0.0.1", grpc_port)]
    assert environment_of(gateway)["EVENSTREAM_BACKEND"] == f"backend:{grpc_port}"
    assert {environment_of(each)["EVENSTREAM_HOST"] for each in services.values()} == {"0.0.0.0"}
    assert volume_of(backend, "EVENSTREAM_CACHE_DIR") == "models"
    assert {volume_of(each, "EVENSTREAM_STATE_DIR") for each in services.values()} == {"state"}


def volume_of(service, variable):
    path = environment_of(service)[variable]
    (name,) = [each["source"] for each in service["volumes"] if path.startswith(each["target"] + "/")]
    return name


def test_every_setting_in_an_env_file_reaches_its_service_and_the_address_opens_the_ports(tmp_path):
    fields = {"gateway": GatewaySettings.model_fields, "backend": BackendSettings.model_fields}
    wiring = {"host", "port", "grpc_port", "metrics_port", "backend", "backend_replicas"}
    given = {variable_name(name): f"my-{name}" for names in fields.values() for name in names.keys() - wiring}
    lines = [*map("=".join, given.items()), "EVENSTREAM_HOST=0.0.0.0", "EVENSTREAM_PORT=80"]
    (tmp_path / "settings.env").write_text("\n".join(lines))
    command = [require_program("docker-compose"), "--env-file", tmp_path / "settings.env", "config"]
    env = {name: value for name, value in os.environ.items() if name not in given}
    services = yaml.safe_load(subprocess.check_output(command, cwd=ROOT, env=env))["services"]
    for service, names in fields.items():
        wanted = {variable_name(name): f"my-{name}" for name in names.keys() - wiring}
        assert wanted.items() <= services[service]["environment"].items(), "run: python -m tests.cli.settings_tables"
        assert mounted(services[service], services[service]["working_dir"] + "/keys.txt") == ROOT / "config/keys.txt"
    (port,) = services["gateway"]["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("0.0.0.0", "80", 8000)


def test_only_the_profile_adds_to_gateway_and_backend(services, cluster):
    assert services.keys() == {"gateway", "backend"}
    assert cluster.keys() - services.keys() == {"replica", "envoy", "prometheus", "grafana"}
    assert {port["host_ip"] for service in cluster.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "ports" not in cluster["replica"]  # Or it could not be scaled.


def mounted(service, path):
    """The file of the repository that a container sees at `path`."""
    (bind,) = [each for each in service["volumes"] if each["type"] == "bind" and path.startswith(each["target"])]
    return Path(bind["source"] + path.removeprefix(bind["target"]))


def test_envoy_and_prometheus_find_every_backend(cluster):
    assert mounted(cluster["envoy"], cluster["envoy"]["command"][1]) == SHIPPED_CONFIG
    resources = yaml.safe_load(SHIPPED_CONFIG.read_text())["static_resources"]
    port = resources["listeners"][0]["address"]["socket_address"]["port_value"]
    assert cluster["gateway"]["environment"]["EVENSTREAM_BACKEND"] == f"envoy:{port}"
    (endpoint,) = resources["clusters"][0]["load_assignment"]["endpoints"][0]["lb_endpoints"]
    jobs = yaml.safe_load(mounted(cluster["prometheus"], "/etc/prometheus/prometheus.yml").read_text())
    (scrape,) = [config for job in jobs["scrape_configs"] for config in job.get("dns_sd_configs", ())]
    for backend in (cluster["backend"], cluster["replica"]):
        (alias,) = backend["networks"]["default"]["aliases"]
        address = {"address": alias, "port_value": BackendSettings().grpc_port}
        assert cluster["gateway"]["environment"]["EVENSTREAM_BACKEND_REPLICAS"] == f"{alias}:{address['port_value']}"
        assert endpoint["endpoint"]["address"]["socket_address"] == address
        assert (scrape["names"], str(scrape["port"])) == ([alias], backend["environment"]["EVENSTREAM_METRICS_PORT"])


def test_grafana_finds_its_dashboard(cluster):
    grafana = cluster["grafana"]
    assert mounted(grafana, "/etc/grafana/provisioning/datasources").is_dir()
    assert mounted(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]).is_file()


@pytest.mark.parametrize(("keys", "written"), [("", ""), ("first%s,second", "first%s")])
def test_prometheus_gets_the_first_key_in_a_file(cluster, tmp_path, keys, written):
    *shell, script = cluster["prometheus"]["entrypoint"]
    script = script.partition("&&")[0].replace("$$", "$").replace("/run/secrets", str(tmp_path))
    subprocess.run([*shell, script], env=os.environ | {"EVENSTREAM_API_KEY": keys}, check=True)
    assert (tmp_path / "api_key").read_text() == written


def test_help_needs_none_of_the_backends_libraries(tmp_path):
    env = only_the_gateways_libraries(tmp_path)
    done = run_program("--help", env=env)
    assert (done.returncode, done.stderr) == (0, "")
    refused = run_program("backend", "--grpc-port", free_port(), env=env)
    assert refused.returncode == 1
    assert refused.stderr.startswith("evenstream: A backend needs the module")


def test_the_services_own_commands_serve_a_request(services, tmp_path):
    """Only what a container's network and disk would give is changed: addresses, ports and folders."""
    port, grpc_port = free_port(), free_port()
    local = {"EVENSTREAM_HOST": "127.0.0.1", "EVENSTREAM_PORT": str(port), "EVENSTREAM_GRPC_PORT": str(grpc_port)}
    local |= {"EVENSTREAM_METRICS_PORT": str(free_port()), "EVENSTREAM_STATE_DIR": str(tmp_path / "state")}
    envs = {}
    for name, service in services.items():
        given = environment_of(service).items()
        envs[name] = {key: value.replace("backend:50051", f"127.0.0.1:{grpc_port}") for key, value in given} | local
        for folder in ("PATH", "EVENSTREAM_CACHE_DIR", "HF_HOME"):
            envs[name].pop(folder, None)
    envs["gateway"] |= only_the_gateways_libraries(tmp_path)

    def start(name):
        return Process([*PROGRAM, *services[name]["command"]], envs[name])

    def is_healthy(name):
        form, program, *arguments = services[name]["healthcheck"]["test"]
        assert (form, program) == ("CMD", "evenstream")
        return run_program(*arguments, env=envs[name]).returncode == 0

    with start("gateway") as gateway:
        gateway.wait_until(lambda: str(port) in gateway.log, "it listened")
        assert not is_healthy("gateway")
        with start("backend") as backend:
            backend.wait_until(lambda: is_healthy("backend"), "it was healthy", 280)
            gateway.wait_until(lambda: is_healthy("gateway"), "it was healthy")
            url = f"http://127.0.0.1:{port}/v1/completions"
            body = {"model": "any", "prompt": "One, two, three,", "max_tokens": 1, "temperature": 0}
            assert httpx.post(url, json=body).status_code == 401
            reply = httpx.post(url, json=body, headers={"authorization": "Bearer compose-key"}, timeout=60)
            assert reply.json()["choices"][0]["text"] == " four"
