"""Completes a wait with the command as installed from an sdist, a wheel and git, and by the README's pip and uvx lines.

    python .ci/install.py [README]

It also checks the plugins' versions and their skill. Installing the plugins takes the real hosts: see hosts.py.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import dumbwaiter_mcp as dw  # noqa: E402
from test_dumbwaiter_mcp import QUICK, Fake  # noqa: E402

SKILL = ".skills/dumbwaiter/SKILL.md"


def snippet(readme, lead):
    """The first code block after some words."""
    found = re.search(re.escape(lead) + r".*?```\w*\n(.*?)```", readme, re.DOTALL)
    assert found, f"The README has no code block after {lead}."
    return found[1]


def line(readme, start):
    """The first line that starts with some words."""
    found = re.search(f"^{re.escape(start)} .*", readme, re.MULTILINE)
    assert found, f"The README has no line that starts with {start}."
    return found[0]


def fresh_clone(folder):
    """Makes a repository in a folder of the tracked files, as they are now, and returns its root."""
    clone = folder / "dumbwaiter"
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    git = ["git", "-c", "user.name=CI", "-c", "user.email=ci@example.com"]
    for arguments in ["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "Copy"]:
        subprocess.run(git + arguments, cwd=clone, env={"PATH": os.environ["PATH"]}, check=True)
    return clone


def shell(command, folder, environment):
    """Runs a command as it is written, and returns its output."""
    return subprocess.check_output(["sh", "-ec", command], cwd=folder, env=environment, text=True)


def pip_install(command, clone, folder, environment):
    """Runs a pip command in the clone, with a new virtual environment active. Returns the program that it installed."""
    venv.create(folder, with_pip=True)
    shell(command, clone, {**environment, "PATH": f"{folder / 'bin'}{os.pathsep}{environment['PATH']}"})
    assert list(folder.glob("lib/*/site-packages/dumbwaiter_mcp-*/**/LICENSE")), f"{command} installed no licence."
    return [folder / "bin/dumbwaiter-mcp"]


def complete_a_wait(program, folder, database, environment):
    place = {"cwd": folder, "text": True}
    version = subprocess.check_output([*program, "--version"], env=environment, **place)
    assert dw.__version__ in version, version

    fake = Fake().serve()
    pull = fake.open_pull()
    job = pull.job("gear-test")
    command = [*program, "wait", "acme/widgets#42", "--json", "--timeout", "30"]
    settings = fake.environment(str(database), **QUICK)
    settings = {**environment, **settings, "no_proxy": "127.0.0.1"}
    child = subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **place)
    assert any(job.name in line for line in child.stderr), "No progress named the running check."
    pull.finish(job)
    result = json.loads(child.communicate()[0])
    assert (child.returncode, result["status"]) == (0, "satisfied"), result
    fake.stop()


def check_plugin_versions():
    """A host keeps its copy of a plugin until the version in the manifest changes."""
    for manifest in ".claude-plugin/plugin.json", ".codex-plugin/plugin.json":
        version = json.loads((ROOT / manifest).read_text("utf-8"))["version"]
        assert version == dw.__version__, f"{manifest} says {version}, and the module {dw.__version__}."
    print(f"ok: both plugins are version {dw.__version__}")


def check_skill():
    printed = subprocess.check_output([sys.executable, dw.__file__, "skill"])
    if not (ROOT / SKILL).exists() or (ROOT / SKILL).read_bytes() != printed:
        sys.exit(f"{SKILL} is out of date. Run: python3 dumbwaiter_mcp.py skill > {SKILL}")
    print(f"ok: {SKILL} is what the skill command prints")


def check_uvx_follows_the_clone(uvx, clone, environment):
    """uv keeps what it has built from a path, and must notice that a pull has changed the module."""
    module = clone / "dumbwaiter_mcp.py"
    module.write_text(f'__version__ = "{dw.__version__}"\ndef main(): print("changed")\n', "utf-8")
    assert shell(f"{uvx} --version", clone, environment) == "changed\n", "uvx ran a stale build."
    print("ok: uvx builds again when the module changes")


def main(scratch, readme):
    # The installers need the user's own settings, to reach a package index for the build's tools.
    withheld = "DUMBWAITER_", "GH_", "GITHUB_", "GITLAB_"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(withheld)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment["UV_CACHE_DIR"] = str(scratch / "uv")
    pip_line, uvx_line = line(readme, "python3 -m pip install"), line(readme, "uvx")
    clone = fresh_clone(scratch)

    # With neither --sdist nor --wheel, this builds the sdist, and the wheel from that.
    build = [sys.executable, "-m", "build", "--quiet", "--outdir", scratch, ".ci/package"]
    subprocess.run(build, cwd=clone, env=environment, check=True)
    sources = {
        "the sdist": next(scratch.glob("*.tar.gz")),
        "the wheel": next(scratch.glob("*.whl")),
        "git": f"git+{clone.as_uri()}#subdirectory=.ci/package",
    }
    commands = {name: f"python3 -m pip install --quiet {shlex.quote(str(source))}" for name, source in sources.items()}
    commands["a path, by the README's pip line"] = pip_line
    for number, (name, command) in enumerate(commands.items()):
        program = pip_install(command, clone, scratch / f"venv{number}", environment)
        complete_a_wait(program, scratch, scratch / f"pip{number}.sqlite", environment)
        print(f"ok: installed from {name}, and completed a wait")

    shell(uvx_line, clone, environment)
    uvx = re.match(r".*? dumbwaiter-mcp\b", uvx_line)[0]
    complete_a_wait(shlex.split(uvx), clone, scratch / "uvx.sqlite", environment)
    print("ok: ran the README's uvx line, and completed a wait")
    check_uvx_follows_the_clone(uvx, clone, environment)


if __name__ == "__main__":
    check_plugin_versions()
    check_skill()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Path(sys.argv[1] if sys.argv[1:] else ROOT / "README.md").read_text("utf-8"))
