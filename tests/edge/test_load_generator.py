"""`benchmarks.speed`, against a small stand-in for another vendor's server."""

import json
import shlex
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from benchmarks import speed


class StopsAtFive(BaseHTTPRequestHandler):
    """It wants a key, and does not know `ignore_eos`."""

    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "first"}, {"id": "second"}]}))

    def do_POST(self):
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["content-length"]))))
        count = min(body["max_tokens"], 5)
        chunks = [{"choices": [{"text": "a"}]}] * count + [{"choices": [], "usage": {"completion_tokens": count}}]
        self.answer("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")

    def answer(self, text):
        allowed = self.headers["authorization"] == "Bearer key"
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(text.encode() if allowed else b"who are you?")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setattr(speed, "SETTLE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), StopsAtFive) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_sweep_counts_the_tokens_that_came_and_reports_every_level(server, tmp_path, capsys):
    sweep = ["--streams", "1", "3", "--requests", "2", "--rounds", "1", "--prompt-tokens", "20", "--reply-tokens", "9"]
    speed.main([f"theirs={server.url}/v1/", *sweep, "--json", str(tmp_path / "out.json")])
    sent = [(body["model"], len(body["prompt"]), body["max_tokens"]) for body in server.bodies[1:]]
    assert sent == [("first", 20, 9)] * 8
    results = json.loads((tmp_path / "out.json").read_text())
    assert [(each["workload"], each["server"]) for each in results] == [
        ("1 at once", "theirs"),
        ("3 at once", "theirs"),
    ]
    for result in results:
        assert result["prompt_tokens_per_second"] / result["reply_tokens_per_second"] == pytest.approx(20 / 5)
        assert 0 < result["first_token_ms"][0] <= result["first_token_ms"][2] <= result["whole_reply_ms"][2]
    assert "3 at once" in capsys.readouterr().out


def test_the_plot_names_each_server_and_workload(server, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        file = tmp_path / "out.svg"
        speed.main([f"one={server.url}", f"two={server.url}", "--only", "solo", "prefill", "--plot", str(file)])
    assert all(f">{text}<" in file.read_text() for text in ("one", "two", "solo", "prefill", "prompt tokens/s"))


def test_a_refusal_or_a_wrong_url_is_one_message(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(SystemExit, match="answered 401: 'who are you"):
        speed.main([server.url])
    with pytest.raises(SystemExit, match="is not a URL"):
        speed.main(["8000"])


STAND_IN = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
from http.server import ThreadingHTTPServer
from tests.edge.test_load_generator import StopsAtFive
name, port, log = sys.argv[1:]
with ThreadingHTTPServer(("127.0.0.1", int(port)), StopsAtFive) as server, open(log, "a", buffering=1) as file:
    server.bodies = []
    try:
        print(name, "started", file=file)
        server.serve_forever()
    finally:
        print(name, "ended after", len(server.bodies), file=file)
"""


def test_started_servers_run_one_at_a_time_and_the_first_again(server, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "WARM_UP_SECONDS", 0)
    monkeypatch.chdir(Path(__file__).parents[2])
    log = tmp_path / "a log"
    arguments = ["--only", "solo", "prefill", "--rounds", "2", "--json", str(tmp_path / "out.json")]
    for name in ("one", "two"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = shlex.join([sys.executable, "-c", STAND_IN, name, str(port), str(log)])
        arguments = [f"{name}=http://127.0.0.1:{port}", *arguments, "--start", name, command]
    speed.main(arguments)
    turns = [f"{name} {event}" for name in ("two", "one", "two") for event in ("started", "ended after 5")]
    assert log.read_text().splitlines() == turns
    results = json.loads((tmp_path / "out.json").read_text())
    assert [each["server"] for each in results] == ["two", "one", "two again"] * 2


def test_a_server_that_cannot_be_started_alone_is_one_message(server, capsys):
    with pytest.raises(SystemExit, match="something already listens"):
        speed.main([f"a={server.url}", "--start", "a", "true"])
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = f"a=http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(SystemExit, match="cannot be run"):
            speed.main([closed, "--start", "a", "no-such-program"])
        with pytest.raises(SystemExit, match=r"It wrote:\nno weights"):
            speed.main([closed, "--start", "a", "echo no weights"])
        with pytest.raises(SystemExit):
            speed.main([closed, f"b={server.url}", "--start", "a", "true"])
    assert "once for each of a, b" in capsys.readouterr().err
