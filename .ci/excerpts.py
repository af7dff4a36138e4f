"""Scores the log excerpt on real logs of failed jobs: it must hold one of each log's model-labelled causes.

The logs are in shared/logs, beside the checkout. Give the names of some to see their excerpts.
"""

import gzip
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import dumbwaiter_mcp as dw  # noqa: E402

LOGS = ROOT.parent / "shared" / "logs"
REQUIRED = 41


def excerpt_of(name):
    with gzip.open(LOGS / f"{name}.log.gz") as log:
        return dw.excerpt(dw.log_lines(iter(lambda: log.read(1 << 16), b"")))


def main(names_to_show):
    if not LOGS.is_dir():
        print("Skipped: there is no shared/logs beside the checkout.")
        return 0
    labels = json.loads((LOGS / "labels.json").read_text(encoding="utf-8"))
    held = 0
    for name, label in labels.items():
        excerpt = excerpt_of(name)
        if name in names_to_show:
            print(f"-- {name}\n{excerpt}")
        if len(excerpt) > dw.MAX_EXCERPT_CHARS:
            print(f"{name}: too long, at {len(excerpt)} characters")
        elif any(cause in excerpt for cause in label["cause"]):
            held += 1
        else:
            print(f"{name}: holds none of {label['cause']}")
    print(f"The excerpt holds a cause in {held} of {len(labels)} logs; {REQUIRED} are required.")
    return 0 if held >= REQUIRED else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
