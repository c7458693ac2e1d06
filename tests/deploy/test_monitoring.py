import json
import re
import subprocess
from pathlib import Path

import yaml

from gateway.telemetry.metrics import Metrics

CONFIG = Path(__file__).parents[2] / "config"
ALERTS = yaml.safe_load((CONFIG / "monitoring/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((CONFIG / "monitoring/grafana/taichi.json").read_text())["panels"]


def test_promtool_takes_the_config_the_alerts_and_the_dashboards_queries(program, tmp_path):
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    (path := tmp_path / "rules.yml").write_text(
        json.dumps({"groups": [{"name": "g", "rules": rules}]})
    )
    for command in (
        ("check", "config", CONFIG / "monitoring/prometheus.yml"),
        ("check", "rules", path),
        ("test", "rules", Path(__file__).with_name("alerts_test.yml")),
    ):
        done = subprocess.run([program("promtool"), *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_metric_that_they_name_exists_and_every_alert_says_what_to_do():
    exported = set(re.findall(r"# TYPE (\w+)", Metrics().render([]).decode()))
    files = [
        *(CONFIG / "monitoring").rglob("*.*"),
        CONFIG / "kubernetes/autoscaling/autoscaler.yaml",
    ]
    named = {name for file in files for name in re.findall(r"taichi_\w+", file.read_text())}
    assert len(named) > 15 and {name.removesuffix("_bucket") for name in named} <= exported
    assert all(len(alert["annotations"]["action"]) > 20 for alert in ALERTS)
