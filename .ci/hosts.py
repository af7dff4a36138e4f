"""Takes a pull request from red to green in real hosts, set up by the README's own lines, with a scripted model.

    npm install --prefix DIR @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @google/gemini-cli@0.72.0
    python .ci/hosts.py DIR/node_modules/.bin              about a minute
    python .ci/hosts.py DIR/node_modules/.bin --login      with no token, and a stand-in gh that is logged in
    python .ci/hosts.py DIR/node_modules/.bin --hold 630   outlasts the default limits of Codex and Gemini CLI

The model waits on a pull request of the fake GitHub, whose check fails. It waits again after that, and a fix passes.
A set-up passes if the model was handed the failed job's log and then the green, at one request for each; if the user's
token and variables reached the server; if the database is the shared one; and if a plugin
offered its skill to the model. The README's commands run as they are written, in a clone of the tracked files.

Needs Linux, root, git, node, unshare and ip: it all runs in a network namespace that has only loopback, and each host
gets a temporary home, a bare environment and dummy keys.
"""

import argparse
import contextlib
import http.server
import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, NamedTuple

from install import fresh_clone, snippet
from isolate import isolate

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from test_dumbwaiter_mcp import TOKENS, Fake, listen  # noqa: E402

CAUSE = "AssertionError: the gear turned 41 times"
LOG = f"FAIL: test_gear\n{CAUSE}\n##[error]Process completed with exit code 1.\n".encode()
PLUGIN_DB = ".dumbwaiter/waits.sqlite"

# Claude Code and Codex begin their first turn without a server that is slow to start, so hosts start one at a time.
STARTING = threading.Lock()

# The `python3` that the README names. It records what the host says, and starts no server that would miss the fake.
PYTHON = """#!/bin/sh
env > {home}/server.env
[ "$GITHUB_API_URL" = {url} ] || {{ echo "GITHUB_API_URL did not reach the server." >> {home}/host.log; exit 1; }}
tee -a {home}/mcp.log | {python} "$@"
"""

# Like the real gh with a keyring, it finds its login only if the way there has reached it.
GH = """#!/bin/sh
[ "$1 $2" = "auth token" ] && [ "$DBUS_SESSION_BUS_ADDRESS" ] && cat "$HOME/gh/token"
"""

# -- The model. For each vendor's API, a function gives the event stream of one reply: a call of wait_start, or "Done."


def flatten(request):
    """A request as text to search. Hosts nest a tool's result in it as JSON within JSON."""
    return json.dumps(request, separators=(",", ":")).replace("\\", "")


def next_arguments(request):
    """What a good agent would now pass to wait_start, or None when it has nothing more to wait for."""
    results = re.findall(r'"wait_id":"(w_[^"]+)","status":"(\w+)"', flatten(request))
    if not results:
        return {"selector": {"url": "acme/widgets#42"}, "condition": "checks_succeeded", "await": True}
    wait_id, status = results[-1]
    return {"after": wait_id, "await": True} if status == "failed" else None


def offered_name(request):
    """The host's name for wait_start, if the request offers it as a tool."""
    found = re.search(r'"name":"(\w*wait_start)"', flatten(request.get("tools")))
    return found and found[1]


def unique(prefix):
    return f"{prefix}_{time.time_ns()}"


def anthropic(request, arguments):
    name = arguments and offered_name(request)
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    if name:
        block = {"type": "tool_use", "id": unique("toolu"), "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": unique("msg"), "role": "assistant", "model": request["model"], "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if name else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai_call(request, arguments):
    """Calls wait_start directly if it is offered. Otherwise Codex has it in a script runner, which must be polled."""
    running = re.search(r"Script running with cell ID (\w+)", json.dumps(request["input"][-1]))
    if running:
        return {"type": "function_call", "name": "wait", "arguments": json.dumps({"cell_id": running[1]})}
    if '"name":"wait_start"' in flatten(request):
        name = {"namespace": "mcp__dumbwaiter", "name": "wait_start"}
        return {"type": "function_call", **name, "arguments": json.dumps(arguments)}
    script = f"text(await tools.mcp__dumbwaiter__wait_start({json.dumps(arguments)}))"
    return {"type": "custom_tool_call", "name": "exec", "input": script}


def openai(request, arguments):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    if arguments:
        item = {"call_id": unique("call"), **openai_call(request, arguments)}
    return [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": unique("resp")}},
    ]


def candidate(part):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


def google(request, arguments):
    name = arguments and offered_name(request)
    part = {"functionCall": {"name": name, "args": arguments}} if name else {"text": "Done."}
    return [candidate(part)]


def as_event(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


# Gemini CLI's default is to have a small model rate the prompt first, and to choose the model by that.
RATING = {"text": json.dumps({"complexity_reasoning": "One tool call.", "complexity_score": 1})}


class Model:
    """Serves one vendor's API, and keeps the requests."""

    MOST_REQUESTS = 200  # A host that refuses the tool would be asked for it for ever.

    def __init__(self, speak):
        requests = self.requests = []
        ratings = self.ratings = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle(self):
                with contextlib.suppress(ConnectionError):  # Hosts try this as their proxy, and hang up when refused.
                    super().handle()

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if self.path.endswith(":generateContent"):
                    ratings.append(request)
                    return self.send("application/json", json.dumps(candidate(RATING)))
                requests.append({"model": self.path, **request})  # Google's API names the model in the path.
                arguments = next_arguments(request) if len(requests) < Model.MOST_REQUESTS else None
                self.send("text/event-stream", "".join(map(as_event, speak(request, arguments))))

            def send(self, content_type, text):
                self.send_response_only(200)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *args):
                pass

        self.url = f"http://127.0.0.1:{listen(Handler).server_port}"

    def was_told(self, words):
        return any(words in flatten(request) for request in self.requests)


# -- The hosts. Each function points one at the model, leaving the model's name to it, and returns flags to add.


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def claude(home, env, url):
    env.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_AUTH_TOKEN="dummy")
    env.update(ENABLE_TOOL_SEARCH="false")  # Or the model would have to look wait_start up first.
    return []


def codex(home, env, url):
    provider = f'model_providers.scripted={{name="scripted", base_url="{url}"}}'
    return ["-c", "model_provider=scripted", "-c", provider]


def gemini(home, env, url):
    settings = json.loads((home / ".gemini/settings.json").read_text())
    settings.setdefault("security", {})["auth"] = {"selectedType": "gemini-api-key"}  # As signing in would.
    write(home / ".gemini/settings.json", json.dumps(settings))
    env.update(GOOGLE_GEMINI_BASE_URL=url, GEMINI_API_KEY="dummy")
    env.update(GITHUB_SHA="0" * 40)  # As in GitHub Actions, where Gemini CLI passes on the fewest variables.
    return []


class Setup(NamedTuple):
    connect: Callable
    speak: Callable
    lead: str  # The README's words before the snippet.
    file: str = ""  # Where in the home the snippet goes. Without one, its lines are commands.


SETUPS = {
    "claude-plugin": Setup(claude, anthropic, "**Claude Code**"),
    "codex-plugin": Setup(codex, openai, "**Codex**"),
    "claude": Setup(claude, anthropic, "**Claude Code, without the plugin**"),
    "codex": Setup(codex, openai, "**Codex, without the plugin**", ".codex/config.toml"),
    "gemini": Setup(gemini, google, "**Gemini CLI**", ".gemini/settings.json"),
}

# -- The user


def exports(home, fake, model, login):
    """What the user has exported: every variable that the server or gh reads, or else as few as can be."""
    few = {"GITHUB_API_URL": fake.url, "GITLAB_API_URL": f"{fake.url}/gitlab/api/v4", "GH_CONFIG_DIR": f"{home}/gh"}
    few["DBUS_SESSION_BUS_ADDRESS"] = f"unix:path={home}/bus"  # The way to the keyring, where gh keeps its token.
    if login:
        return few
    certificates = ssl.get_default_verify_paths()
    return {
        **few,
        "GITHUB_TOKEN": TOKENS["github"],
        "GH_TOKEN": "ghp_unused",
        "GH_ENTERPRISE_TOKEN": TOKENS["github"],  # The fake is not github.com, so these two come first.
        "GITHUB_ENTERPRISE_TOKEN": TOKENS["github"],
        "GITLAB_TOKEN": TOKENS["gitlab"],
        "GLAB_CONFIG_DIR": f"{home}/glab",
        "XDG_CONFIG_HOME": f"{home}/.config",
        "XDG_RUNTIME_DIR": str(home),
        **dict.fromkeys(["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"], model.url),  # It proxies nothing.
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "127.0.0.1,localhost"),
        "SSL_CERT_FILE": certificates.openssl_cafile,
        "SSL_CERT_DIR": certificates.openssl_capath,
        "GITHUB_RUN_ID": "1",
        "RUNNER_NAME": "runner",
        "CI_JOB_ID": "1",
        "DUMBWAITER_DB": f"{home}/exported.sqlite",
        "DUMBWAITER_AWAIT_TTL_SECS": "900",
        "DUMBWAITER_ENGINE": "0",
        "DUMBWAITER_WATCHER": "0",
        "DUMBWAITER_POLL_MIN_SECS": "1",
        "DUMBWAITER_POLL_MAX_SECS": "30",
        "DUMBWAITER_SETTLE_SECS": "2",
        "DUMBWAITER_LOGIN": "0",
        "DUMBWAITER_DEBUG": "0",
    }


def furnish(home, executables, fake):
    """Makes a home with a project in it, and returns the environment of a user who has exported nothing."""
    subprocess.run(["git", "init", "--quiet", home / "project"], check=True)
    write(home / "gh/token", TOKENS["github"])
    write(home / "bin/gh", GH)
    write(home / "bin/python3", PYTHON.format(url=fake.url, python=shlex.quote(sys.executable), home=home))
    for program in (home / "bin").iterdir():
        program.chmod(0o755)
    for log in "mcp.log", "server.env":
        (home / log).touch()
    path = f"{home}/bin:{executables.resolve()}:{Path(shutil.which('node')).parent}:{os.defpath}"
    return {"HOME": str(home), "PATH": path}


def follow_readme(readme, setup, home, place):
    """Sets the host up as the README says, and returns the README's command for running it unattended."""
    clone = fresh_clone(home)
    lines = snippet(readme, setup.lead)
    if setup.file:
        write(home / setup.file, lines.replace("/path/to", str(clone)))
    else:
        subprocess.run(["sh", "-ec", lines], stdout=place["stderr"], **{**place, "cwd": clone})
    commands = map(shlex.split, snippet(readme, "**Unattended**").splitlines())
    return next(command for command in commands if command[0] == setup.connect.__name__)


# -- The check


def run_until(host, test, patience=120):
    """Returns when the test holds, the host has ended, or it has had long enough."""
    deadline = time.monotonic() + patience
    while not test() and host.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)


def play_ci(host, pull, job, model, hold):
    """Fails the check after a while, and pushes a fix once the model has heard."""
    run_until(host, lambda: False, patience=hold)
    pull.finish(job, "failure")
    run_until(host, lambda: model.was_told('"status":"failed"'))
    pull.push()
    pull.job("unit", "success")
    run_until(host, lambda: False)
    host.kill()


def variable_faults(name, home, exported):
    received = dict(re.findall(r"^(\w+)=(.*)", (home / "server.env").read_text(), re.MULTILINE))
    if name != "claude-plugin":  # Only its manifest can give a variable a default. The others fix the database's place.
        exported = {key: value for key, value in exported.items() if key != "DUMBWAITER_DB"}
    if SETUPS[name].file:  # The README tells the user to add any other.
        exported = {
            key: value for key, value in exported.items() if f'"{key}"' in (home / SETUPS[name].file).read_text()
        }
    lost = [variable for variable, value in exported.items() if received.get(variable) != value]
    if lost:
        yield f"these did not reach the server: {', '.join(lost)}"


def story_faults(name, home, fake, model):
    if not re.search(r'"name":"\w*wait_start"', flatten(model.requests[:1])):
        yield "the first request did not offer wait_start (on a busy machine, the host may not have waited for it)"
    if not model.was_told(CAUSE):
        yield "the failed job's log did not reach the model"
    if not model.was_told('"status":"satisfied"'):
        yield "the green did not reach the model"
    if len(model.requests) != 3:
        yield "the model should get 3 requests: the prompt, the red and the green"
    if {request.token for request in fake.requests if "/repos/" in request.url} != {TOKENS["github"]}:
        yield "the fake did not get the token"
    databases = [home / PLUGIN_DB, home / "exported.sqlite"]
    if not any(path.exists() for path in databases):
        yield f"the database is not at ~/{PLUGIN_DB}"


def listed_skills(place):
    """What Claude Code says of the plugin's skills, such as "Skills (1) dumbwaiter"."""
    details = subprocess.run(["claude", "plugin", "details", "dumbwaiter"], stdout=subprocess.PIPE, text=True, **place)
    found = re.search(r"Skills \(\d+\).*", details.stdout)
    return " ".join(found[0].split()) if found else "no skills"


def skill_faults(model, listed):
    if "- dumbwaiter:dumbwaiter" not in flatten(model.requests[:1]):  # Both hosts list it as plugin:skill.
        yield "the first request did not offer the skill"
    if listed not in (None, "Skills (1) dumbwaiter"):
        yield "Claude Code does not list the skill"


def check(name, options, home):
    setup = SETUPS[name]
    fake = Fake().serve()
    pull = fake.open_pull()
    job = pull.job("unit", log=LOG)
    model = Model(setup.speak)
    exported = exports(home, fake, model, options.login)
    env = {**furnish(home, options.bin, fake), **exported}
    with STARTING, (home / "host.log").open("a") as log:
        place = {"cwd": home / "project", "env": env, "stdin": subprocess.DEVNULL, "stderr": log}
        command = follow_readme(options.readme.read_text("utf-8"), setup, home, place)
        flags = setup.connect(home, env, model.url)
        version = re.search(r"\d[\d.]+", subprocess.check_output([command[0], "--version"], text=True, **place))[0]
        listed = listed_skills(place) if name == "claude-plugin" else None
        model.requests.clear()  # For that list, Claude Code has the API count the skill's tokens.
        host = subprocess.Popen(command + flags, stdout=log, **place)
        run_until(host, lambda: fake.requests)
    play_ci(host, pull, job, model, options.hold)

    faults = [*story_faults(name, home, fake, model), *variable_faults(name, home, exported)]
    revisions = re.findall(r'protocolVersion":"([\d-]+)', (home / "mcp.log").read_text("utf-8")) or ["unused"]
    models = sorted({re.sub(r".*/|:.*", "", request["model"]) for request in model.requests})
    facts = f"{name} {version}, MCP {revisions[-1]}, {len(model.requests)} requests to {' and '.join(models)}"
    if model.ratings:
        facts += f", and {len(model.ratings)} to choose that model"
    if listed:
        facts += f'; it lists "{listed}"'
    if name.endswith("-plugin"):
        faults += skill_faults(model, listed)
        facts += "" if faults else "; the model was offered the skill"
    if faults:
        print("\n  ".join([f"FAILED: {facts}", *faults]), (home / "host.log").read_text("utf-8")[-2000:], sep="\n")
    else:
        print(f"ok: {facts}")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bin", type=Path, help="the folder with the hosts' executables")
    parser.add_argument("--hosts", nargs="+", choices=SETUPS, default=list(SETUPS), help="default: all")
    parser.add_argument("--hold", type=float, default=5, metavar="SECS", help="how long the check runs (under 900)")
    parser.add_argument("--login", action="store_true", help="export no token, so that the server must ask gh")
    parser.add_argument("--readme", type=Path, default=ROOT / "README.md", help="where the snippets are")
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(SETUPS)) as pool:
        return not all(list(pool.map(lambda name: check(name, options, Path(folder, name)), options.hosts)))


if __name__ == "__main__":
    sys.exit(main())
