"""Keeps a script, and every program that it starts, off the network. Needs Linux, root, unshare and ip."""

import os
import subprocess
import sys


def isolate():
    """Starts the running script again in namespaces of its own, and returns there, with loopback up.

    Whatever the script did before the call is done twice, so call it first. The script becomes process 1 of a new
    PID namespace, with its own /proc: when it ends, so does everything that it left running.
    """
    if os.getpid() != 1 or os.environ.pop("DUMBWAITER_ISOLATED", None) is None:
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], {**os.environ, "DUMBWAITER_ISOLATED": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
