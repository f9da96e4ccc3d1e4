"""A program that imports `triton-mesh` once, and forks a process for each run of it.

Importing takes over a second of CPU, and the tests run hundreds of sidecars and commands.
`forking.py` is the client. Requests arrive on standard input, which is a socket.
The arguments are the modules to import, and the last of them is the command line.
"""

import gc
import importlib
import json
import os
import runpy
import socket
import sys


def main():
    *_, command_line = map(importlib.import_module, sys.argv[1:])
    command_line.build()
    assert len(os.listdir("/proc/self/task")) == 1, "an import has started a thread"  # noqa: PTH208
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as requests:
        requests.send(b"ready")
        request, (replies, *streams) = await_request_in_a_child(requests)
    group, *described = json.loads(request)
    if pid := os.fork():
        report(pid, group, replies)
    os.close(replies)
    os.setpgid(0, group)
    run(streams, *described)


def await_request_in_a_child(requests):
    """Return once for each request, in a new process. The server exits when its client does."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 2**20, 4)
        if not request:
            os._exit(0)
        if not os.fork():
            return request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def report(pid, group, replies):
    """Send the client the process's id and later its exit status, and exit."""
    try:
        os.setpgid(pid, group)  # The child does so too, but the client may kill the group first.
        os.write(replies, b"%d" % pid)
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        os.write(replies, b"%d" % status)
        os.read(replies, 1)  # Until the client has the status, the id must not be used again.
        os.waitpid(pid, 0)
    finally:
        os._exit(0)


def run(streams, arguments, folder, environment):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    module, *sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as done:
        if module != "triton_mesh" or not isinstance(done.code, int):
            raise
        # Taking down all the modules that were loaded ahead costs three times what a command does.
        sys.stdout.flush()
        os._exit(done.code)


if __name__ == "__main__":
    main()
