"""The files under deploy/, read as the tools that use them would."""

import os
import re
from pathlib import Path

import yaml

from gateway.config.load import load_config

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MANIFESTS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
NO_ENV_FILE = Path(os.devnull)


def image_environment():
    return dict(re.findall(r"(GATEWAY_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))


def config_in_image(environment):
    return load_config({}, image_environment() | environment, NO_ENV_FILE)


def resources_of(manifest):
    return {resource["kind"]: resource for resource in yaml.safe_load_all(manifest.read_text())}


def env_example_with_key(key):
    return (DEPLOY / ".env.example").read_text().replace("GATEWAY_API_KEY=\n", f"GATEWAY_API_KEY={key}\n")
