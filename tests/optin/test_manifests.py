"""The Compose file and the Kubernetes manifests, through their validators.

Needs `docker-compose` (version 2.24 or later; no engine) and `kubernetes-validate` (from PyPI) on PATH:

    pytest -m optin tests/optin/test_manifests.py
"""

import json
import shutil
import subprocess

import pytest

from tests.support.deployments import DEPLOY, MANIFESTS, config_in_image, env_example_with_key
from tests.support.gateway import clean_environment

pytestmark = pytest.mark.optin


def run(program, *arguments, cwd=None):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    return subprocess.run([program, *arguments], cwd=cwd, env=clean_environment(), capture_output=True, text=True)


@pytest.mark.parametrize(("key", "host"), [(None, "simulator"), ("sk-held", "api.openai.com")])
def test_compose_accepts_the_file_and_its_settings_load(tmp_path, key, host):
    shutil.copy(DEPLOY / "compose.yaml", tmp_path)
    if key:
        (tmp_path / ".env").write_text(env_example_with_key(key))
    result = run("docker-compose", "config", "--format", "json", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout)["services"]
    route = config_in_image(services["gateway"]["environment"]).routes.default
    assert (route.held_key, route.upstream.host) == (key, host)
    assert "sk-held" not in json.dumps(services["app"])


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.stem)
def test_a_manifest_is_valid_where_a_misspelt_one_is_not(manifest, tmp_path):
    result = run("kubernetes-validate", "--strict", manifest)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("passed for resource") == manifest.read_text().count("\nkind: ")
    (misspelt := tmp_path / manifest.name).write_text(manifest.read_text().replace("livenessProbe", "liveProbe"))
    assert run("kubernetes-validate", "--strict", misspelt).returncode != 0
