"""Makes the mistakes of someone who extends the module, in a copy of it, and checks that mypy finds each."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MISTAKES = {  # Each with the code of the error that it must give.
    "class Half(Provider): ...\nHALF = HOSTS['github']._replace(provider=Half)": "type-abstract",
    "class Bent(GitHub):\n    def read_tip(self) -> int: return 0": "override",
    "def misspelt_kind(case: Case) -> Fact: return case.fact(Kind.GREN, '')": "attr-defined",
    "NO_ADVICE = Meaning('head')": "call-arg",
    "def misspelt_state(check: Check) -> bool: return check.state == 'pased'": "comparison-overlap",
    "def unread_part(snapshot: Snapshot) -> bool: return snapshot.merging.auto_merge": "union-attr",
}


def main():
    source = (ROOT / "dumbwaiter_mcp.py").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "mistaken.py")
        copy.write_text("\n".join([source, *MISTAKES, ""]), encoding="utf-8")
        command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", ROOT / ".ci/cache/mypy", copy]
        said = subprocess.run(command, capture_output=True, text=True).stdout
    found = set(re.findall(r"(?m)\[([a-z-]+)\]$", said))
    unseen = [mistake for mistake, code in MISTAKES.items() if code not in found]
    print(*unseen, f"mypy finds {len(MISTAKES) - len(unseen)} of {len(MISTAKES)} mistakes.", sep="\n")
    return bool(unseen)


if __name__ == "__main__":
    sys.exit(main())
