"""What the Helm chart renders agrees with the binary. No cluster is involved."""

import json
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import yaml

from support import ROOT
from support.manual import code_blocks, commands
from support.processes import Process, free_port, run
from support.rest import Rest, texts
from support.server import BINARY

WORKERS, ADMIN, ISTIO, ISTIO_IDENTITY, LINKERD = code_blocks("docs/deploying.md", "yaml")
KEYS = {caller: f"{caller}-0123456789abcdef" for caller in ("alice", "root", "fleet")}
ALICE = {"X-API-Key": KEYS["alice"]}
GATEWAY = "URI=spiffe://cluster.local/ns/istio-system/sa/istio-ingressgateway"
WORKLOAD = "URI=spiffe://cluster.local/ns/shop/sa/web"
XFCC = "x-forwarded-client-cert"
HELM = ["helm", "template", "agent", ROOT / "deploy/chart", "--namespace=team", "--values=-"]
ROLLING = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}
PYTHON = {"PYTHONPATH": str(ROOT / "python/src")}


def render(*flags, **values):
    """The objects' specs by kind, and that of the workers' Deployment as `workers`."""
    documents = yaml.safe_load_all(run(*HELM, *flags, input=json.dumps(values)))
    return {
        "workers" if each["metadata"]["name"] == "agent-workers" else each["kind"]: each["spec"] for each in documents
    }


def render_against(cleanup, tmp_path, deployment):
    """The Deployment that Helm renders when it can ask a stand-in for the cluster, which may have one already."""

    def resources(version, kind):
        resource = {"name": f"{kind.lower()}s", "kind": kind, "namespaced": True, "verbs": ["get"]}
        return {"groupVersion": version, "resources": [resource]}

    groups = [
        {"name": name, "versions": [{"groupVersion": f"{name}/v1", "version": "v1"}]} for name in ("apps", "policy")
    ]
    answers = {
        "/version": {"major": "1", "minor": "30", "gitVersion": "v1.30.0"},
        "/api": {"versions": ["v1"]},
        "/api/v1": resources("v1", "Service"),
        "/apis": {"groups": groups},
        "/apis/apps/v1": resources("apps/v1", "Deployment"),
        "/apis/policy/v1": resources("policy/v1", "PodDisruptionBudget"),
        "/apis/apps/v1/namespaces/team/deployments/agent": deployment,
    }

    class Cluster(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = answers.get(self.path.partition("?")[0])
            self.send_response(200 if answer else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

    cluster = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Cluster))
    threading.Thread(target=cluster.serve_forever, daemon=True).start()
    cleanup.callback(cluster.shutdown)
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{cluster.server_port}"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    flags = ["--dry-run=server", "--is-upgrade", "--disable-openapi-validation", f"--kubeconfig={tmp_path}/kubeconfig"]
    return yaml.safe_load(run(*HELM, *flags, "--show-only=templates/deployment.yaml", input="{}"))


def container_of(deployment):
    [container] = deployment["template"]["spec"]["containers"]
    return container


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def outside_the_image(argument):
    return argument.replace("python", sys.executable).replace("/opt/", f"{ROOT}/examples/")


def start(serve, container, database, tmp_path, **changes):
    """Run the container's command, with what the cluster would supply."""
    (tmp_path / "keys").write_text("".join(f"{caller} {key}\n" for caller, key in KEYS.items()))
    from_the_cluster = {
        "A2AD_LISTEN": "127.0.0.1:0",
        "A2AD_METRICS_LISTEN": "127.0.0.1:0",
        "A2AD_STORE": database,
        "A2AD_API_KEYS": str(tmp_path / "keys"),
    }
    env = variables(container)
    command, *flags = container["args"]
    assert command == "serve"
    return serve(*flags, env={name: from_the_cluster.get(name, value) for name, value in env.items()} | changes)


def start_worker(cleanup, container, server, tmp_path):
    env = variables(container)
    assert env["A2AD_URL"] == "http://agent.team.svc:50051"
    assert env["A2AD_KEY"] == {"secretKeyRef": {"name": "a2ad", "key": "worker-key"}}
    # A Secret that is made from a file keeps the file's last newline.
    env |= PYTHON | {"A2AD_URL": server.url, "A2AD_KEY": KEYS["fleet"] + "\n"}
    return cleanup.enter_context(Process([outside_the_image(each) for each in container["command"]], tmp_path, env))


def shouted(url):
    return texts(Rest(url, ALICE).task("hello")["artifacts"][0]) == ["HELLO"]


def assert_passes_its_probes(server, container):
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        target = container[probe]["httpGet"]
        assert {"name": "A2AD_LISTEN", "value": f"[::]:{target['port']}"} in container["env"]
        assert status(server, target["path"]) == 200


def status(server, path, headers=None, source="127.0.0.1"):
    transport = httpx.HTTPTransport(local_address=source)
    with httpx.Client(base_url=server.url, transport=transport, timeout=30, trust_env=False) as client:
        return client.get(path, headers={"A2A-Version": "1.0"} | (headers or {})).status_code


def test_the_rendered_settings_start_a_server_that_passes_its_probes(serve, database, tmp_path):
    container = container_of(render(args=["--exec", "wc -w"])["Deployment"])
    server = start(serve, container, database, tmp_path)
    assert_passes_its_probes(server, container)
    assert server.rest.card()["supportedInterfaces"][-1]["url"] == "agent.team.svc:50051"
    task = Rest(server.url, ALICE).task("one two three")
    assert "".join(texts(task["artifacts"][0])).strip() == "3"
    assert server.stop() == 0
    assert run("psql", database, "-XAtc", "SELECT count(*) > 0 FROM pg_stat_user_tables") == "t\n"
    assert all(isinstance(json.loads(line), dict) for line in server.log().splitlines())


@pytest.mark.parametrize(
    ("values", "sidecar", "gateway", "workload"),
    [(ISTIO, "127.0.0.6", 401, 401), (ISTIO_IDENTITY, "127.0.0.6", 403, 200), (LINKERD, "127.0.0.1", 401, 401)],
    ids=["istio", "istio-identity", "linkerd"],
)
def test_the_manuals_values_for_a_mesh_let_no_outsider_in(
    serve, database, tmp_path, values, sidecar, gateway, workload
):
    container = container_of(render(**yaml.safe_load(values))["Deployment"])
    server = start(serve, container, database, tmp_path)
    assert_passes_its_probes(server, container)
    for headers, expected in [
        ({}, 401),
        ({"l5d-client-id": "web.shop.serviceaccount.identity.linkerd.cluster.local"}, 401),
        ({XFCC: GATEWAY}, gateway),
        ({XFCC: f"{WORKLOAD},{GATEWAY}"}, gateway),
        ({XFCC: GATEWAY} | ALICE, 200),
        ({XFCC: WORKLOAD}, workload),
    ]:
        assert status(server, "/tasks", headers, sidecar) == expected, headers
    assert status(server, "/tasks", {XFCC: WORKLOAD}) == 401


@pytest.mark.parametrize("has_ipv6", [True, False], ids=["dual-stack", "no-ipv6"])
def test_the_rendered_addresses_take_every_ip_version_that_the_node_has(serve, database, tmp_path, has_ipv6):
    container = container_of(render()["Deployment"])
    ports = {"A2AD_LISTEN": free_port(), "A2AD_METRICS_LISTEN": free_port()}
    rendered = variables(container)
    changes = {name: f"{rendered[name].rpartition(':')[0]}:{port}" for name, port in ports.items()}
    if not has_ipv6:
        changes["LD_PRELOAD"] = str(tmp_path / "no_ipv6.so")
        run("cc", "-shared", "-fPIC", "-o", changes["LD_PRELOAD"], ROOT / "tests/interop/peers/no_ipv6.c")
    server = start(serve, container, database, tmp_path, **changes)
    assert server.address.startswith("[::]:" if has_ipv6 else "0.0.0.0:")
    for host in ["127.0.0.1", "[::1]"] if has_ipv6 else ["127.0.0.1"]:
        for port, path in zip(ports.values(), ["/readyz", "/metrics"], strict=True):
            assert httpx.get(f"http://{host}:{port}{path}", trust_env=False).status_code == 200


def test_the_manuals_install_command_serves_a_local_worker(serve, database, tmp_path):
    [install] = commands("docs/deploying.md", "helm install ")
    container = container_of(render(*shlex.split(install.replace("\\\n", ""))[4:])["Deployment"])
    container["args"] = [outside_the_image(each) for each in container["args"]]
    assert shouted(start(serve, container, database, tmp_path, **PYTHON).url)


def test_a_rendered_worker_serves_the_clients_of_every_replica(serve, cleanup, database, tmp_path):
    chart = render(publicUrl="https://agent.example", **yaml.safe_load(WORKERS))
    container = container_of(chart["Deployment"])
    replicas = [start(serve, container, database, tmp_path) for _ in range(2)]
    # The workers connect through the Service, which has only the replicas that are ready.
    assert_passes_its_probes(replicas[0], container)
    worker = start_worker(cleanup, container_of(chart["workers"]), replicas[0], tmp_path)
    assert all(shouted(replica.url) for replica in replicas)
    assert worker.stop() == 0


def test_workers_of_a_named_agent_add_no_default_agent(serve, cleanup, database, tmp_path):
    (tmp_path / "a2ad.toml").write_text('[agents.shout]\nallow-worker = ["key:fleet"]\n')
    workers = yaml.safe_load(WORKERS)["workers"] | {"agent": "shout"}
    chart = render(args=[f"--config={tmp_path}/a2ad.toml"], workers=workers)
    server = start(serve, container_of(chart["Deployment"]), database, tmp_path)
    start_worker(cleanup, container_of(chart["workers"]), server, tmp_path)
    assert shouted(f"{server.url}/shout")
    assert status(server, "/.well-known/agent-card.json") == 404


def test_workers_have_their_own_pods_image_and_grace_period():
    plain = render()
    chart = render(workers=yaml.safe_load(WORKERS)["workers"] | {"gracePeriodSeconds": 900})
    assert chart["Deployment"]["selector"] == plain["Deployment"]["selector"]
    server_labels = {"app.kubernetes.io/name": "a2ad", "app.kubernetes.io/instance": "agent"}
    assert chart["Deployment"]["selector"]["matchLabels"] == server_labels
    assert (chart["Service"], chart["PodDisruptionBudget"]) == (plain["Service"], plain["PodDisruptionBudget"])

    pod = chart["workers"]["template"]
    labels = pod["metadata"]["labels"]
    assert chart["workers"]["selector"]["matchLabels"] == labels
    assert not server_labels.items() <= labels.items()
    assert not labels.items() <= server_labels.items()
    assert pod["spec"]["terminationGracePeriodSeconds"] == 900
    assert container_of(chart["workers"])["image"] == "registry.example/shout:1"
    assert "database-url" not in json.dumps(pod)
    assert "api-keys" not in json.dumps(pod)


def test_workers_default_to_the_servers_image():
    chart = render(image={"tag": "7"}, workers={"enabled": True, "command": ["python", "/opt/shout.py"]})
    assert container_of(chart["workers"])["image"] == container_of(chart["Deployment"])["image"] == "a2ad:7"


@pytest.mark.parametrize(("changes", "host"), [({}, "127.0.0.1"), ({"host": "[::]"}, "[::]")], ids=["loopback", "open"])
def test_the_admin_port_admits_operators_alone_and_is_not_on_the_service(serve, database, tmp_path, changes, host):
    chart = render(admin=yaml.safe_load(ADMIN)["admin"] | changes)
    assert chart["Service"] == render()["Service"]
    container = container_of(chart["Deployment"])
    assert variables(container)["A2AD_ADMIN_LISTEN"] == f"{host}:50052"
    assert {"name": "admin", "containerPort": 50052} in container["ports"]

    port = free_port()
    server = start(serve, container, database, tmp_path, A2AD_ADMIN_LISTEN=f"{host}:{port}")
    task = Rest(server.url, ALICE).task("hello")
    assert task["id"] in run("env", f"A2AD_KEY={KEYS['root']}", BINARY, "tasks", "list", f"--admin={port}")
    for caller, admitted in [("root", True), ("alice", False)]:
        headers = {"Host": "a2ad.localhost:50052", "X-API-Key": KEYS[caller]}
        page = httpx.get(f"http://127.0.0.1:{port}/tasks", headers=headers, trust_env=False)
        assert (task["id"] in page.text) == admitted, caller


@pytest.mark.parametrize("values", [{}, {"admin": None, "workers": None}], ids=["defaults", "reused-values"])
def test_workers_and_the_admin_port_are_off_unless_asked_for(values):
    chart = render(**values)
    assert chart.keys() == {"Deployment", "Service", "PodDisruptionBudget"}
    assert not variables(container_of(chart["Deployment"])).keys() & {"A2AD_ADMIN_LISTEN", "A2AD_ALLOW_WORKER"}


@pytest.mark.parametrize(("part", "missing"), [("admin", "admin.operators"), ("workers", "workers.command")])
def test_values_that_could_not_start_are_refused_by_name(part, missing):
    done = subprocess.run(HELM, input=json.dumps({part: {"enabled": True}}), capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert f"{missing} must" in done.stderr


def test_a_worker_is_not_process_1_and_a_long_migration_is_not_killed():
    chart = render(**yaml.safe_load(WORKERS))
    assert chart["workers"]["template"]["spec"]["shareProcessNamespace"] is True
    probe = container_of(chart["Deployment"])["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 24 * 3600


def test_an_upgrade_stops_the_old_replicas_first_only_when_the_format_changes(cleanup, tmp_path):
    installed = render_against(cleanup, tmp_path, None)
    assert installed["spec"]["strategy"] == ROLLING
    assert render_against(cleanup, tmp_path, installed) == installed
    for metadata in [{}, {"annotations": {"a2ad/format": "2"}}]:
        upgraded = render_against(cleanup, tmp_path, installed | {"metadata": {"name": "agent"} | metadata})
        assert upgraded["spec"]["strategy"] == {"type": "Recreate"}
        # The next upgrade rolls again, and restarts no pod by itself.
        assert render_against(cleanup, tmp_path, upgraded) == installed
        assert upgraded["spec"]["template"] == installed["spec"]["template"]


def test_without_a_cluster_a_value_stops_the_old_replicas_first():
    assert render()["Deployment"]["strategy"] == ROLLING
    assert render(stopOldReplicasFirst=True)["Deployment"]["strategy"] == {"type": "Recreate"}


def test_the_chart_names_the_format_that_the_binary_writes(serve, database, tmp_path):
    start(serve, container_of(render()["Deployment"]), database, tmp_path)
    annotations = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())["annotations"]
    assert run("psql", database, "-XAtc", "SELECT version FROM a2ad_format").strip() == annotations["a2ad/format"]


def test_the_grace_period_outlasts_the_drain():
    pod = render(drainSeconds=300)["Deployment"]["template"]["spec"]
    assert {"name": "A2AD_DRAIN", "value": "300s"} in pod["containers"][0]["env"]
    assert pod["terminationGracePeriodSeconds"] == 315


def test_the_service_and_the_budget_select_the_pods():
    chart = render()
    labels = chart["Deployment"]["template"]["metadata"]["labels"]
    assert chart["Service"]["selector"] == chart["PodDisruptionBudget"]["selector"]["matchLabels"] == labels


def test_the_values_for_a_mesh_identity_replace_the_api_keys():
    pod_ip = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    chart = render(apiKeys={"secret": ""}, service={"appProtocol": ""}, env=[pod_ip])
    assert pod_ip in chart["Deployment"]["template"]["spec"]["containers"][0]["env"]
    assert "api-keys" not in json.dumps(chart)
    assert "appProtocol" not in chart["Service"]["ports"][0]
