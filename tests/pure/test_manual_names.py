"""The manual names everything that an operator has to look up."""

import re
from pathlib import Path

import pytest
import yaml

from gateway.telemetry.summary import AttemptSummary, Summary

ROOT = Path(__file__).parents[2]


def named_on(page):
    return set(re.findall(r"`(\w+)[`=]", (ROOT / "docs" / page).read_text(encoding="utf-8")))


@pytest.mark.parametrize("line", [Summary, AttemptSummary])
def test_every_log_field_is_explained(line):
    assert set(line.__struct_fields__) - named_on("observability.md") == set()


def test_the_alerts_that_are_explained_are_those_that_exist():
    groups = yaml.safe_load((ROOT / "deploy" / "prometheus-alerts.yml").read_text(encoding="utf-8"))["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"]}
    assert {name for name in named_on("troubleshooting.md") if name.startswith("Gateway")} == alerts
