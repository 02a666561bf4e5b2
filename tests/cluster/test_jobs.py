"""What `ray[default]` adds: Jobs, metrics and the autoscaler's view of demand."""

import json
import re
import time
import urllib.request

import pytest

from rollmill.cluster.metrics import COUNTERS, GAUGES
from tests.cluster.lab import METRICS_PORT, from_afar, kill_all
from tests.support.counter import STEPS, outcomes, wait_until, write_sweep

pytest.importorskip("opencensus", reason="needs the cluster extra")
pytestmark = [pytest.mark.timeout(1200), pytest.mark.xdist_group("nodes")]
DASHBOARD_PORT = 8265


def get(lab, port, path):
    headers = {"Authorization": f"Bearer {lab.env['RAY_AUTH_TOKEN']}"}
    with urllib.request.urlopen(
        urllib.request.Request(f"http://{lab.head.ip}:{port}{path}", headers=headers)
    ) as answer:
        return answer.read().decode()


def slowly(read):
    """For `wait_until`, on something that is costly to ask."""
    return lambda: time.sleep(1) or read()


def test_a_job_outlives_its_submitter_reports_metrics_and_resumes_when_resubmitted(lab, model):
    key = "sk-only-in-the-heads-environment"
    endpoint = {"base_url": from_afar(model.url), "api_key_env": "MARKER_KEY", "max_attempts": 3}
    write_sweep(lab.project, model, tasks=20, endpoint=endpoint, run={"workers": None})
    lab.env["MARKER_KEY"] = key
    lab.start_head("--dashboard-host=0.0.0.0", f"--metrics-export-port={METRICS_PORT}")
    del lab.env["MARKER_KEY"]
    lab.start_nodes(1)
    laptop, address = lab.machine(), f"--address=http://{lab.head.ip}:{DASHBOARD_PORT}"
    submit = "ray", "job", "submit", address, "--working-dir=."
    sweep = "--", "rollmill", "run", "sweep.yaml"

    def job():
        return json.loads(get(lab, DASHBOARD_PORT, "/api/jobs/first"))

    def metrics():
        text = get(lab, METRICS_PORT, "/metrics")
        return {name: float(value) for name, value in re.findall(r'ray_rollmill_(\w+){.*run="counter".*} (\S+)', text)}

    first_statuses = iter([429])
    model.status = lambda task, turn: next(first_statuses, 200) if task == "t0" else 400 if task == "t1" else 200
    model.hold = lambda task, turn: int(task[1:]) >= 10 and turn == 2
    submitter = laptop.start(*submit, "--submission-id=first", *sweep)
    wait_until(lambda: model.held == 10 or submitter.poll() is not None, 400)
    assert submitter.poll() is None, submitter.communicate()
    laptop.kill()

    def metrics_are_in():
        print(shown := metrics())
        counts = {"live_trials": 10, "scored_trials": 9, "planned_trials": 20, "errors_total": 1}
        complete = shown.keys() >= {*GAUGES, *(f"{name}_total" for name in COUNTERS)}
        return complete and shown.items() >= (counts | {"calls_total": model.total}).items()

    wait_until(slowly(metrics_are_in))
    assert job()["status"] == "RUNNING" and key not in get(lab, DASHBOARD_PORT, "/api/jobs/")

    assert laptop.run("ray", "job", "stop", address, "first").returncode == 0
    wait_until(slowly(lambda: job()["status"] == "STOPPED" and not any(one.workers() for one in lab.machines)))
    model.status, model.hold, before = (lambda task, turn: 200), (lambda task, turn: False), model.total
    (lab.project / "notes.txt").write_text("This makes it another upload.")
    again = laptop.run(*submit, *sweep)
    print(again.stdout)
    assert again.returncode == 0
    assert len(outcomes(lab.home / "runs/counter")) == 20
    assert model.total - before == 10 * 2 + STEPS


def test_the_autoscaler_is_asked_for_cores_only_while_they_could_be_used(lab, model):
    lab.start_head("--dashboard-host=0.0.0.0")
    lab.start_nodes(1)

    def claims():
        listing = json.loads(get(lab, DASHBOARD_PORT, "/api/v0/placement_groups?limit=1000"))
        return sorted(group["state"] for group in listing["data"]["result"]["result"] if group["state"] != "REMOVED")

    def drive(name, **options):
        options["endpoint"] = {"base_url": from_afar(model.url)} | options.get("endpoint", {})
        sweep = write_sweep(lab.project / name, model, tasks=100, repeats=1000, run={"workers": None}, **options)
        # A tool on the event loop makes it lag, so the worker counts as busy even if other programs take the cores.
        suite = sweep.with_name("counter.py")
        suite.write_text(suite.read_text().replace("def add", "async def add"))
        before = model.total
        driver = lab.head.start("rollmill", "run", sweep, "--out", lab.project / name / "run", "--address", lab.address)
        wait_until(lambda: model.total > before + 20, 300)
        return driver

    driver = drive("limited", endpoint={"limits": {"rpm": 600}})
    wait_until(slowly(lambda: claims() == ["CREATED"]))  # a worker's start may keep it busy for a while
    for _ in range(20):
        assert claims() == ["CREATED"]
        time.sleep(1)
    kill_all([driver.pid])
    wait_until(slowly(lambda: not claims()))

    status = "ray", "status", "--address", lab.address
    driver = drive("busy", tool="sum(range(1_000_000))")
    wait_until(slowly(lambda: "PENDING" in claims()), 300)
    wait_until(slowly(lambda: "pending placement groups" in lab.head.run(*status).stdout))
    [joined] = lab.start_nodes(1)
    wait_until(slowly(lambda: joined.workers() and claims().count("CREATED") == 2))
    print(claims())
    kill_all([driver.pid])
    wait_until(slowly(lambda: not claims() and not any(machine.workers() for machine in lab.machines)))
