"""Runs scripts in forks of a process that has imported PyTorch and DeepSpeed, which saves about 7 s for each.

`python fork_server.py DIRECTORY SCRIPT [ARGUMENT ...]` is the client. It behaves like `python SCRIPT [ARGUMENT ...]`,
except that the preloaded modules have read the server's environment. Each rank has its own server, so that ranks differ
in their hash seeds, as in a real job. A server runs one script at a time.
"""

import faulthandler
import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory

PRELOADED_MODULES = "rank_jobs", "ledom.train.metrics.event_file"
OUTPUT_FDS = 1, 2


def prepare_fork_client(world_size=1):
    """Start the missing servers for `world_size` ranks, and return the arguments of Python that precede a script."""
    for rank in range(world_size):
        _start_server(rank)
    return [__file__, _create_socket_directory().name]


@cache
def _create_socket_directory():
    return TemporaryDirectory(prefix="ledom-fork-")


@cache
def _start_server(rank):
    """Return the server's process, which exits when its standard input closes. Clients may connect immediately."""
    with socket.create_server(f"{_create_socket_directory().name}/{rank}", family=socket.AF_UNIX) as listener:
        command = sys.executable, __file__, "--serve", str(listener.fileno())
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()])


def _serve_clients(listener):
    gc.disable()
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()  # a collection in a fork would copy every page of the heap
    gc.enable()
    while sys.stdin not in wait([listener, sys.stdin]):
        with suppress(ConnectionError, EOFError):  # the client was killed
            _serve_client(listener.accept()[0])


def _serve_client(client):
    """Run the client's script and send its exit status. The script is killed if the client disconnects."""
    _, fds, _, _ = socket.recv_fds(client, 1, len(OUTPUT_FDS))
    with Connection(client.detach()) as connection:
        try:
            process = multiprocessing.get_context("fork").Process(target=_run_script, args=(fds, *connection.recv()))
            process.start()
        finally:
            for fd in fds:
                os.close(fd)
        if connection in wait([process.sentinel, connection]):
            process.kill()
        process.join()
        connection.send(process.exitcode)


def _run_script(fds, arguments, environment, working_directory):
    for source_fd, target_fd in zip(fds, OUTPUT_FDS, strict=True):
        os.dup2(source_fd, target_fd)
    faulthandler.enable()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    # A new process would have its own seeds. Python reseeds `random` itself.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).parent)
    runpy.run_path(arguments[0], run_name="__main__")


def _run_client(socket_directory, *arguments):
    client = socket.socket(socket.AF_UNIX)
    client.connect(f"{socket_directory}/{os.environ.get('RANK', 0)}")
    socket.send_fds(client, [b"\0"], OUTPUT_FDS)
    with Connection(client.detach()) as connection:
        connection.send((list(arguments), dict(os.environ), Path.cwd()))
        return connection.recv()


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _serve_clients(socket.socket(fileno=int(sys.argv[2])))
        os._exit(0)  # Triton would report the frozen objects as leaks
    sys.exit(_run_client(*sys.argv[1:]))
