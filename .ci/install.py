"""Installs the command from a built wheel and from git, outside the checkout, and completes a wait with each."""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from test_dumbwaiter_mcp import QUICK, Fake, bare  # noqa: E402


def install_and_wait(source, folder):
    venv.create(folder, with_pip=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check", source]
    subprocess.run(pip, cwd=folder, check=True)
    fake = Fake().serve()
    pull = fake.open_pull()
    job = pull.job("test")
    command = [folder / "bin/dumbwaiter-mcp", "wait", "acme/widgets#42", "--json", "--timeout", "30"]
    environment = bare(fake.environment(str(folder / "waits.sqlite"), **QUICK))
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert b"test to come" in child.stderr.readline()
    pull.finish(job)
    result = json.loads(child.communicate()[0])
    assert (child.returncode, result["status"]) == (0, "satisfied"), result
    fake.stop()


with tempfile.TemporaryDirectory() as scratch:
    scratch = Path(scratch)
    build = [sys.executable, "-m", "build", "--quiet", "--wheel", "--outdir", scratch, ROOT / ".ci/package"]
    subprocess.run(build, check=True)
    sources = {"wheel": next(scratch.glob("*.whl")), "git": f"git+{ROOT.as_uri()}#subdirectory=.ci/package"}
    for name, source in sources.items():
        install_and_wait(source, scratch / name)
        print(f"ok: installed from {name}, and completed a wait")
