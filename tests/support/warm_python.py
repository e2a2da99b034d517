"""A `python -m MODULE` that is forked from a server which has already done its imports.

They are most of what a command or a small workload costs, and a check pays them in every probe and
rank. The command gets its caller's arguments, environment, folder, streams and signals, and dies
with it. It is not its caller's child, so tests of how processes end use the real interpreter.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import site
import socket
import sys

_STREAMS = (0, 1, 2)


def call(launcher, *arguments):
    """Stands where the interpreter would, and ends as the command did."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(f"{launcher}.socket")
        request = json.dumps([arguments, dict(os.environ), os.getcwd()])  # noqa: PTH109
        socket.send_fds(server, [request.encode()], _STREAMS)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        status = int(server.recv(16))
    sys.exit(status if status >= 0 else 128 - status)


def serve(launcher, *modules):
    """Until its stdin closes."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    if "torch" in sys.modules:
        sys.executable = launcher  # so that torchrun's ranks are forked too
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{launcher}.socket")
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request, streams, *_ = socket.recv_fds(caller, 2**20, len(_STREAMS))
            if pid := os.fork():
                _relay(caller, pid)
            caller.close()
            _run(streams, *json.loads(request))
            return
        caller.close()


def _relay(caller, pid):
    """Signals go one way, and the exit status the other."""
    ended = os.pidfd_open(pid)
    with contextlib.suppress(OSError):
        while ended not in select.select([caller, ended], [], [])[0] and (number := caller.recv(1)):
            os.kill(pid, number[0])
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        caller.send(str(status).encode())
    os._exit(0)


def _run(streams, arguments, environment, folder):
    os.setsid()
    for stream, number in zip(streams, _STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    # The old one remembers that the server's was a file.
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    module, *rest = arguments[arguments.index("-m") + 1 :]
    sys.orig_argv, sys.argv = [sys.executable, *arguments], [module, *rest]
    sys.path[:0] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    {"call": call, "serve": serve}[sys.argv[1]](*sys.argv[2:])
