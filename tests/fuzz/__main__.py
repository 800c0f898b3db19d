import json
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway"]):
    from tests.fuzz.targets import TARGETS, seeds

_ODD_VALUES = (None, True, -1, 2**70, 1.5, float("nan"), "", "\ud83d", "error", [], [None], [[]], [{}], {}, {"a": {}})


def _swap_a_value(node, chance):
    if not isinstance(node, dict | list) or not node or chance.random() < 0.1:
        return chance.choice(_ODD_VALUES)
    key = chance.choice(list(node)) if isinstance(node, dict) else chance.randrange(len(node))
    node[key] = _swap_a_value(node[key], chance)
    return node


def mutate(data, max_size, seed):
    """Byte mutations seldom leave valid JSON, so half the time a value inside it changes its type instead."""
    chance, lines = random.Random(seed), data.split(b"\n")
    number = chance.randrange(len(lines))
    prefix, brace, rest = lines[number].partition(b"{")
    if chance.random() < 0.5:
        try:
            lines[number] = prefix + json.dumps(_swap_a_value(json.loads(brace + rest), chance)).encode()
            return b"\n".join(lines)[:max_size]
        except (ValueError, RecursionError):
            pass
    return atheris.Mutate(data, max_size)


if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m tests.fuzz {{{','.join(TARGETS)}}} [libFuzzer options]")
target = TARGETS[sys.argv[1]]
corpus = Path(tempfile.mkdtemp(prefix="gateway-fuzz-"))
for number, seed in enumerate(seeds(target)):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}/", *sys.argv[2:], str(corpus)], target, custom_mutator=mutate)
atheris.Fuzz()
