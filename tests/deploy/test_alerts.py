"""Each alert fires on its own trouble, and none fires on a healthy day."""

import json

from ruamel.yaml import YAML

from tests.deploy.test_files import ALERTS, run
from tests.support.servers import tool

FIRST_TOKEN = 'runyard_model_time_to_first_token_seconds_bucket{{model="m",le="{}"}}'
# One value a minute: `A+BxN` starts at A and adds B, N times.
HEALTHY = {
    'up{job="runyard"}': "1x400",
    "runyard_runs_active": "3x400",
    'runyard_runs_finished_total{state="succeeded"}': "0+50x400",
    'runyard_runs_finished_total{state="failed"}': "0+1x400",
    "runyard_queue_age_seconds": "2x400",
    "runyard_runs_refused_total": "0x295 900x105",
    "runyard_takeovers_total": "0x295 40x105",
    'runyard_model_breaker_open{model="m"}': "0x295 1 0x104",
    FIRST_TOKEN.format(1): "0+50x400",
    FIRST_TOKEN.format(60): "0+50x400",
    FIRST_TOKEN.format("+Inf"): "0+50x400",
    'runyard_tool_duration_seconds_count{tool="t",outcome="succeeded"}': "0+10x400",
    'runyard_tool_duration_seconds_count{tool="t",outcome="unknown"}': "0+1x400",
    "runyard_approvals_pending": "5x400",
    "runyard_model_cost_usd_total": "0+0.2x400",
}
TROUBLE = {
    "RunyardProcessDown": {'up{job="runyard"}': "0x400"},
    "RunyardNoOrchestrator": {"runyard_runs_active": "3x10"},
    "RunyardRunsFailing": {'runyard_runs_finished_total{state="failed"}': "0+10x400"},
    "RunyardQueueStuck": {"runyard_queue_age_seconds": "0+60x400"},
    "RunyardQueueFull": {"runyard_runs_refused_total": "0+60x400"},
    "RunyardTakeovers": {"runyard_takeovers_total": "0+1x400"},
    "RunyardModelResting": {'runyard_model_breaker_open{model="m"}': "1x400"},
    "RunyardSlowFirstToken": {FIRST_TOKEN.format(1): "0x400"},
    "RunyardToolFailing": {'runyard_tool_duration_seconds_count{tool="t",outcome="unknown"}': "0+20x400"},
    "RunyardApprovalsWaiting": {"runyard_approvals_pending": "30x400"},
    "RunyardSpendJump": {"runyard_model_cost_usd_total": "0+0.2x270 54+5x130"},
}


def case(name, series, firing):
    samples = [{"labels": f'{{alertname="{each}"}}', "value": 1} for each in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": labels, "values": values} for labels, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "5h", "exp_samples": samples}],
    }


def test_each_alert_fires_on_its_own_trouble_alone(tmp_path):
    assert list(TROUBLE) == [rule["alert"] for rule in YAML(typ="safe").load(ALERTS)["groups"][0]["rules"]]
    cases = [case("healthy", HEALTHY, []), *(case(name, HEALTHY | change, [name]) for name, change in TROUBLE.items())]
    (tmp_path / "cases.yaml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "evaluation_interval": "5m", "tests": cases})
    )
    run(tool("promtool"), "test", "rules", tmp_path / "cases.yaml")
