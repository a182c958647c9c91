"""Starting the roles of a job one by one, on loopback."""

import json
import os
import pickle
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from ranks import environment


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def tf_config(cluster, job, index=0):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


@contextmanager
def processes(folder):
    """Gives a function that starts one. Whatever still runs at the end is killed."""
    started = []

    def start(command, **variables):
        path = folder / f"output-{len(started)}"
        with path.open("w") as output:
            options = {"env": environment() | variables, "cwd": folder, "stdout": output, "stderr": output}
            started.append(subprocess.Popen(list(map(str, command)), **options))
        started[-1].said = path.read_text
        return started[-1]

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


def calling(function, *arguments):
    """The command of a process that calls a function at the top level of a module."""
    code = f"from {function.__module__} import {function.__name__} as call; call(*{arguments!r})"
    return [sys.executable, "-c", code]


def assert_end(job, status, words="", seconds=200):
    for process in job:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        assert process.returncode == status and words in process.said(), "\n---\n".join(each.said() for each in job)


def listening(pid):
    """The addresses and ports at which a process of ours listens. It needs Linux."""
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            own.add(str(descriptor.readlink()))
    found = []
    for table in filter(Path.exists, (Path(f"/proc/{pid}/net/tcp"), Path(f"/proc/{pid}/net/tcp6"))):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                ip, port = row[1].split(":")
                found.append((socket.inet_ntoa(bytes.fromhex(ip)[::-1]) if len(ip) == 8 else ip, int(port, 16)))
    return found


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def send_foreign_bytes(process, trap):
    """To each port of a role that the test started, all of which must be on loopback. Gives their number."""
    ports, bait = listening(process.pid), pickle.dumps(Trap(trap))
    assert {ip for ip, _ in ports} == {"127.0.0.1"}
    for address in ports:
        for data in (b"", bait, len(bait).to_bytes(8, "little") + bait, b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096):
            with socket.create_connection(address, 5) as link, suppress(ConnectionError):
                link.sendall(data)
    return len(ports)
