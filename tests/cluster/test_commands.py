"""The real commands on a real Ray, all of whose nodes are on this machine's loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from inferry.cli.main import main
from tests.support import encoders, eventually, has_exited, pages

WORKER, ACTOR = "inferry.service.worker", "ray::InferryReplica"
CHATS, VECTORS, PAGES = 300, 20, 12


@pytest.fixture
def here(monkeypatch, capsys):
    """Runs a command that needs no Ray in this process, where none can be started."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["inferry", *map(str, arguments)])
            patch.setattr("inferry.cluster.connection.start_child", None)
            with pytest.raises(SystemExit) as ended:
                main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def start():
    started = []

    def run(*arguments, env=None, before="pass"):
        code = f"import inferry; {before}; from inferry.cli.main import main; main()"
        command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=env, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def finish(process):
    """Its report, and what it said besides its progress."""
    out, err = process.communicate(timeout=180)
    assert process.returncode == 0, err
    said = [line for line in err.splitlines() if not line.startswith(("Rows:", "Reading pages:"))]
    assert all(line.startswith("inferry: ") for line in said), err
    return json.loads(out), "\n".join(said)


def chats(count, **fields):
    for number in range(count):
        messages = [{"role": "user", "content": f"Count from {number}."}]
        body = {"messages": messages, "seed": number, "max_tokens": 24, "ignore_eos": True}
        yield {"custom_id": f"chat-{number}", "url": "/v1/chat/completions", "body": body | fields}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def results(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    found = {}
    for record in records:
        body = record["response"]["body"]
        found[record["custom_id"]] = record["id"], body.get("choices") or body["data"]
    assert len(found) == len(records)
    return found


def outputs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def freeze_worker(node):
    """It starts only when its replica has a call, which from now on cannot finish."""
    (worker,) = eventually(lambda: node.processes(WORKER), 90)
    worker.suspend()
    return worker


def test_rows_outlast_a_node_and_an_actor(cluster, start, here, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("json", "msgspec", "numpy", "queue", "random", "ray"):
        Path(f"{name}.py").write_text("raise SystemExit('a file of the user shadows a library')")
    encoders.save(tmp_path / "encoder")
    vectors = [
        {"custom_id": n, "url": "/v1/embeddings", "body": {"model": "./encoder", "input": "a" * n}}
        for n in range(1, VECTORS + 1)
    ]
    rows = [*chats(CHATS), *vectors]
    command = ["batch", "in.jsonl", "-m", tiny, "--threads", 1, "--json", "-o"]
    write(Path("in.jsonl"), rows[:10])
    assert here(*command, "ray.jsonl")[0] == 0
    write(Path("in.jsonl"), rows)

    second = cluster.add()
    run = start(*command, "ray.jsonl", "--ray-address", cluster.address, env=cluster.env)
    freeze_worker(second)
    assert here(*command, "one.jsonl")[0] == 0
    eventually(lambda: Path("ray.jsonl").read_bytes().count(b"\n") > 20, 90)
    assert run.poll() is None
    (actor,), workers = cluster.head.processes(ACTOR), cluster.head.processes(WORKER)
    actor.kill()
    second.kill()
    summary, said = finish(run)

    assert (summary["completed"], summary["resumed"], summary["failed"]) == (len(rows), 10, 0)
    assert said.count("its work is sent again") == 2
    assert f"({second.said[:8]}) was lost" in said
    assert workers
    eventually(lambda: all(has_exited(worker.pid) for worker in workers))
    assert results(Path("ray.jsonl")) == results(Path("one.jsonl"))
    assert json.loads(here(*command, "ray.jsonl")[1])["resumed"] == len(rows)
    assert json.loads(here(*command, "one.jsonl", "--ray")[1])["resumed"] == len(rows)


def test_pages_reach_a_node_that_joins_and_outlast_it(cluster, start, here, seeing, tmp_path):
    (source := tmp_path / "book.pdf").write_bytes(pages.make_pdf(*[pages.prose] * PAGES)[0])
    one, spread = tmp_path / "one", tmp_path / "ray"
    command = ["ocr", source, "-m", seeing, "--text-layer", "never", "--max-tokens", 24]
    command += ["--threads", 1, "--json", "-o"]
    assert here(*command, spread, "--pages", "1-2")[0] == 0

    run = start(*command, spread, "--ray-address", cluster.address, env=cluster.env)
    held = freeze_worker(cluster.head)
    second = cluster.add()
    freeze_worker(second)
    held.resume()
    assert here(*command, one)[0] == 0
    assert "0 of" in run.stderr.readline()
    assert "1 of" in run.stderr.readline()
    assert run.poll() is None
    second.kill()
    (outcome,), said = finish(run)

    assert (outcome["pages"], outcome["resumed"]) == (PAGES, 2)
    assert f"({second.said[:8]}) was lost" in said
    assert outputs(spread) == outputs(one)
    read = json.loads(outputs(one)["book.json"])["pages"]
    assert len({json.dumps(page["blocks"]) for page in read}) > PAGES // 2
    assert json.loads(here(*command, spread)[1])[0]["resumed"] == PAGES
    assert json.loads(here(*command, one, "--ray")[1])[0]["resumed"] == PAGES


def test_a_node_with_another_version_stops_the_run(cluster, start, tiny, tmp_path):
    source, output = write(tmp_path / "in.jsonl", chats(1)), tmp_path / "out.jsonl"
    command = ["batch", source, "-o", output, "-m", tiny, "--ray-address", cluster.address]
    run = start(*command, env=cluster.env, before="inferry.__version__ = '99'")
    error = run.communicate(timeout=90)[1]
    assert run.returncode == 1
    assert "has Inferry 0." in error
    assert "install Inferry 99" in error
    assert not output.exists()


def test_a_local_ray_is_private_and_ends_with_a_killed_command(start, tiny, tmp_path):
    source = write(tmp_path / "in.jsonl", chats(2, max_tokens=60000))
    run = start("batch", source, "-o", tmp_path / "out.jsonl", "-m", tiny, "--ray", "--replicas", 2)
    command = psutil.Process(run.pid)

    def lines():
        found = {}
        for each in command.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found[each] = " ".join(each.cmdline())
        return found if sum(WORKER in line for line in found.values()) == 2 else None

    family = eventually(lines, 90)
    assert not any("dashboard.py" in line for line in family.values())  # It asks the clouds.
    addresses = {
        address.ip.removeprefix("::ffff:")
        for each in [command, *family]
        for connection in each.net_connections()
        for address in (connection.laddr, connection.raddr)
        if address
    }
    assert addresses == {"127.0.0.1"}
    words = " ".join(family.values()).split()
    folder = next(Path(word.partition("=")[2]) for word in words if word.startswith("--temp_dir="))
    assert folder.exists()
    os.kill(run.pid, signal.SIGKILL)
    eventually(lambda: all(has_exited(each.pid) for each in family))
    assert not folder.exists()


@pytest.mark.parametrize("command", ["batch", "ocr"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray --url http://127.0.0.1:1", "not for --ray"),
        ("--ray-address 127.0.0.1:1 --url http://127.0.0.1:1", "not for --ray"),
        ("--replicas 2", "--replicas is for --ray"),
        ("--ray --replicas 0", "replicas"),
        ("--ray-address 127.0.0.1", "HOST:PORT"),
        ("--ray-address ray://127.0.0.1:1", "HOST:PORT"),
    ],
)
def test_wrong_usage(here, tmp_path, command, flags, message):
    status, _, error = here(command, tmp_path / "in", "-o", tmp_path / "out", *flags.split())
    assert status == 2
    assert message in error


def test_an_address_where_nothing_listens(start, tiny, tmp_path):
    source = write(tmp_path / "in.jsonl", chats(1))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        run = start("batch", source, "-o", tmp_path / "out", "-m", tiny, "--ray-address", address)
        error = run.communicate(timeout=60)[1]
    assert run.returncode == 1
    assert f"cannot reach Ray at {address}" in error


def test_without_the_extra(here, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, error = here("batch", tmp_path / "in", "-o", tmp_path / "out", "--ray")
    assert status == 1
    assert "pip install 'inferry[ray]'" in error
