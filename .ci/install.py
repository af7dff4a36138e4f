"""Completes a wait with the command as installed from a built wheel, from git, and by the README's uvx line.

    python .ci/install.py [README]

It also checks the plugins' versions. Installing the plugins takes the real hosts: see hosts.py.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import dumbwaiter_mcp as dw  # noqa: E402
from test_dumbwaiter_mcp import QUICK, Fake  # noqa: E402

PUBLIC_URL = "https://github.com/OWNER/dumbwaiter"


def snippet(readme, lead):
    """The first code block after some words."""
    found = re.search(re.escape(lead) + r".*?```\w*\n(.*?)```", readme, re.DOTALL)
    assert found, f"The README has no code block after {lead}."
    return found[1]


def publish(folder):
    """Commits the tracked files, as they are now, to a new repository in a folder.

    Returns a git configuration under which the project's public addresses lead there, so that the README's lines run
    as they are written.
    """
    repository = folder / "published.git"
    config = folder / ".gitconfig"
    addresses = [f"{PUBLIC_URL}.git", PUBLIC_URL, "git@github.com:OWNER/dumbwaiter.git"]
    rewrites = "".join(f"insteadOf = {address}\n" for address in addresses)
    config.write_text(f'[user]\nname = CI\nemail = ci@example.com\n[url "{repository.as_uri()}"]\n{rewrites}')

    def git(*arguments):
        place = {"cwd": ROOT, "env": {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": str(config)}}
        return subprocess.check_output(["git", *arguments], text=True, **place)

    git("init", "--quiet", "--bare", repository)
    elsewhere = ["--git-dir", repository, "--work-tree", ROOT]
    git(*elsewhere, "add", *git("ls-files").splitlines())
    git(*elsewhere, "commit", "--quiet", "--message", "Publish")
    return config


def pip_install(source, folder, environment):
    """Returns the command that was installed."""
    venv.create(folder, with_pip=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check", source]
    subprocess.run(pip, cwd=folder, env=environment, check=True)
    return [folder / "bin/dumbwaiter-mcp"]


def complete_a_wait(program, folder, environment):
    place = {"cwd": folder, "text": True}
    version = subprocess.check_output([*program, "--version"], env=environment, **place)
    assert dw.__version__ in version, version

    fake = Fake().serve()
    pull = fake.open_pull()
    job = pull.job("gear-test")
    command = [*program, "wait", "acme/widgets#42", "--json", "--timeout", "30"]
    settings = fake.environment(str(folder / "waits.sqlite"), **QUICK)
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


def main(scratch, readme):
    # The installers need the user's own settings, to reach a package index for the build's tools.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DUMBWAITER_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment["GIT_CONFIG_GLOBAL"] = str(publish(scratch))
    environment["UV_CACHE_DIR"] = str(scratch / "uv")
    environment["UV_NO_GITHUB_FAST_PATH"] = "1"  # Or uv would ask GitHub's API for the commit, instead of git.

    build = [sys.executable, "-m", "build", "--quiet", "--wheel", "--outdir", scratch, ROOT / ".ci/package"]
    subprocess.run(build, check=True)
    uvx = re.search(r"^uvx .*? dumbwaiter-mcp\b", readme, re.MULTILINE)
    assert uvx, "The README has no line that starts with uvx."
    programs = {
        "a wheel": pip_install(next(scratch.glob("*.whl")), scratch / "wheel", environment),
        "git": pip_install(f"git+{PUBLIC_URL}#subdirectory=.ci/package", scratch / "git", environment),
        "uvx": shlex.split(uvx[0]),
    }
    for name, program in programs.items():
        complete_a_wait(program, scratch, environment)
        print(f"ok: installed from {name}, and completed a wait")


if __name__ == "__main__":
    check_plugin_versions()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Path(sys.argv[1] if sys.argv[1:] else ROOT / "README.md").read_text("utf-8"))
