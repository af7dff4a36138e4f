"""Completes a wait in real hosts, each configured by its snippet in the README and driven by a scripted model.

    npm install --prefix DIR @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 @google/gemini-cli@0.72.0
    python .ci/hosts.py DIR/node_modules/.bin              about a minute
    python .ci/hosts.py DIR/node_modules/.bin --hold 630   outlasts the default limits of Codex and Gemini CLI

The model calls wait_start on a pull request of the fake GitHub, whose checks then pass. A host passes if it hands the
model `satisfied`, and the fake saw the token. Needs Linux, root, node, unshare and ip: it all runs in a network
namespace that has only loopback, and each host gets a temporary home, a bare environment and dummy keys.
"""

import argparse
import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from isolate import isolate

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from test_dumbwaiter_mcp import TOKENS, Fake, listen  # noqa: E402

PROMPT = "Tell me when CI has passed."
ARGUMENTS = {"selector": {"url": "acme/widgets#42"}, "condition": "checks_succeeded", "await": True}

# The `python` that the snippets name. It records what the host says, and starts no server that would miss the fake.
PYTHON = """#!/bin/sh
[ "$GITHUB_API_URL" = {url} ] || {{ echo "GITHUB_API_URL did not reach the server." >> {home}/host.log; exit 1; }}
tee -a {home}/mcp.log | {python} "$@"
"""

# -- The model. Each function is the event stream of one reply in a vendor's API: a call of wait_start, or "Done."


def anthropic(call):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    if call:
        block = {"type": "tool_use", "id": "toolu_1", "name": "mcp__dumbwaiter__wait_start", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(ARGUMENTS)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{time.time_ns()}", "role": "assistant", "model": "scripted", "content": [], "usage": usage}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai(call):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    if call:
        item = {"type": "function_call", "call_id": "call_1", "namespace": "mcp__dumbwaiter", "name": "wait_start"}
        item["arguments"] = json.dumps(ARGUMENTS)
    return [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1"}},
    ]


def google(call):
    part = {"functionCall": {"name": "mcp_dumbwaiter_wait_start", "args": ARGUMENTS}} if call else {"text": "Done."}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]


def serve_model(speak, log):
    """Serves a model that logs its requests and calls wait_start once, when first offered it. Returns its URL."""
    called = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with log.open("a") as file:
                print(json.dumps(body), file=file)
            call = not called.is_set() and "wait_start" in json.dumps(body.get("tools"))
            if call:
                called.set()
            self.send_response_only(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in speak(call):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

        def log_message(self, *args):
            pass

    return f"http://127.0.0.1:{listen(Handler).server_port}"


# -- The hosts. Each function applies the README's snippet, points the host at the model, and returns its command.


def snippet(readme, lead):
    """The first code block after some words."""
    block = re.search(re.escape(lead) + r".*?```\w*\n(.*?)```", readme, re.DOTALL)[1]
    return block.replace("/path/to", str(ROOT))


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def claude(readme, home, env, model):
    env.update(ANTHROPIC_BASE_URL=model, ANTHROPIC_AUTH_TOKEN="dummy")
    env.update(ENABLE_TOOL_SEARCH="false")  # Or the model would have to look wait_start up first.
    add = shlex.split(snippet(readme, "Claude Code:"))
    subprocess.run(add, cwd=home / "project", env=env, stdout=subprocess.DEVNULL, check=True)
    return ["claude", "-p", PROMPT, "--allowedTools", "mcp__dumbwaiter"]


def codex(readme, home, env, model):
    write(home / ".codex/config.toml", snippet(readme, "**Codex**"))
    provider = f'model_providers.scripted={{name="scripted", base_url="{model}"}}'
    options = ["-m", "scripted", "-c", "model_provider=scripted", "-c", provider]
    return ["codex", "exec", "--skip-git-repo-check", *options, PROMPT]


def gemini(readme, home, env, model):
    write(home / ".gemini/settings.json", snippet(readme, "**Gemini CLI**"))
    write(home / "project/.gemini/settings.json", '{"security": {"auth": {"selectedType": "gemini-api-key"}}}')
    env.update(GOOGLE_GEMINI_BASE_URL=model, GEMINI_API_KEY="dummy", GEMINI_CLI_TRUST_WORKSPACE="true")
    return ["gemini", "-m", "scripted", "--allowed-mcp-server-names", "dumbwaiter", "-p", PROMPT]


HOSTS = {"claude": (claude, anthropic), "codex": (codex, openai), "gemini": (gemini, google)}

# -- The check


def prepare(home, executables, fake):
    """Furnishes a home, and returns the environment of a user who has exported a token and an API's address."""
    (home / "project").mkdir(parents=True)
    write(home / "bin/python", PYTHON.format(url=fake.url, python=shlex.quote(sys.executable), home=home))
    (home / "bin/python").chmod(0o755)
    for log in ("mcp.log", "model.log"):
        (home / log).touch()
    path = f"{home}/bin:{executables.resolve()}:{Path(shutil.which('node')).parent}:{os.defpath}"
    exported = {"GITHUB_TOKEN": TOKENS["github"], "GITHUB_API_URL": fake.url}
    # With GITHUB_SHA set, as in GitHub Actions, Gemini CLI passes on only the variables that its snippet names.
    return {"HOME": str(home), "PATH": path, "GITHUB_SHA": "0" * 40, **exported}


def check(name, options, home):
    configure, speak = HOSTS[name]
    fake = Fake().serve()
    pull = fake.open_pull()
    job = pull.job("unit")
    env = prepare(home, options.bin, fake)
    command = configure(options.readme.read_text("utf-8"), home, env, serve_model(speak, home / "model.log"))
    with (home / "host.log").open("a") as log:
        place = {"cwd": home / "project", "env": env, "stdin": subprocess.DEVNULL, "stderr": log}
        version = re.search(r"\d[\d.]+", subprocess.check_output([name, "--version"], text=True, **place))[0]
        host = subprocess.Popen(command, stdout=log, **place)

    deadline, waited = time.time() + options.hold + 120, 0
    while host.poll() is None and time.time() < deadline:
        time.sleep(0.5)
        waited = time.time() - fake.requests[0].at if fake.requests else 0
        if waited > options.hold and not job.result:
            pull.finish(job)
    host.kill()

    heard = (home / "model.log").read_text().replace("\\", "")  # Hosts nest the result as JSON within JSON.
    satisfied = bool(job.result) and '"status":"satisfied"' in heard
    revisions = re.findall(r'protocolVersion":"([\d-]+)', (home / "mcp.log").read_text("utf-8")) or ["unused"]
    token = {request.token for request in fake.requests} == {TOKENS["github"]}
    print(
        f"{'ok' if satisfied and token else 'FAILED'}: {name} {version}, MCP {revisions[-1]}, "
        f"{'' if satisfied else 'not '}satisfied after {waited:.0f} s, token {'' if token else 'not '}seen"
    )
    if not (satisfied and token):
        print((home / "host.log").read_text("utf-8")[-2000:])
    return satisfied and token


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bin", type=Path, help="the folder with the hosts' executables")
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=list(HOSTS), help="default: all, at once")
    parser.add_argument("--hold", type=float, default=5, metavar="SECS", help="how long the checks run (under 900)")
    parser.add_argument("--readme", type=Path, default=ROOT / "README.md", help="where the snippets are")
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(HOSTS)) as pool:
        return not all(list(pool.map(lambda name: check(name, options, Path(folder, name)), options.hosts)))


if __name__ == "__main__":
    sys.exit(main())
