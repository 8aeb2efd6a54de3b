"""`kvhal bench serve` on servers that prove nothing, and the plots. tests/operator has the real hits."""

import http.server
import json
import threading
from xml.etree import ElementTree

import pytest

from kvhal.bench import plot, serve
from kvhal.bench.timing import Spread
from kvhal.cli import bench_serve, main

EVENT = {
    "choices": [{"logprobs": {"tokens": ["a"], "top_logprobs": [{"a": -1.0}]}}],
    "usage": {"prompt_tokens_details": {"cached_tokens": 256}},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        self.send_response(200 if self.path in self.server.pages else 404)
        self.end_headers()
        self.wfile.write(self.server.pages.get(self.path, "").encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """It claims a hit on every prompt."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url, running.seen = f"http://127.0.0.1:{running.server_port}", []
        running.pages = {
            "/v1/models": json.dumps({"data": [{"id": "tiny", "max_model_len": 1024}]}),
            "/v1/completions": f"data: {json.dumps(EVENT)}\n\n",
            "/reset_prefix_cache": '{"success": true}',
        }
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [("", "no proven hit"), ('vllm:request_success_total{engine="0"} 0\n', "runs without kvhal")],
)
def test_a_claimed_hit_gets_no_figure(server, capsys, metrics, cause):
    server.pages["/metrics"] = metrics
    assert main(["bench", "serve", server.url, "--reset", "--tokens", "256", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["results"] == []
    assert cause in report["failures"][0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tokens", "256", "--tokens", "1024"], "room for a prefix of 992 tokens"),
        (["--model", "other"], "does not serve other"),
        (["--plot", "figures.txt"], "end the name with one of .png"),
        (["--plot", "no/such/folder/figures.png"], "make its folder first"),
    ],
)
def test_it_refuses_before_it_sends_a_prompt(server, capsys, words, message):
    assert main(["bench", "serve", server.url, *words]) == 2
    assert message in capsys.readouterr().err
    assert "/v1/completions" not in server.seen


def test_a_plot_without_matplotlib_names_the_extra(server, capsys, monkeypatch):
    monkeypatch.setattr(plot, "find_spec", lambda _name: None)
    assert main(["bench", "serve", server.url, "--plot", "figures.png"]) == 2
    assert "`plot` extra" in capsys.readouterr().err


def test_the_plot_shows_each_figure_and_keeps_a_name_as_text(tmp_path):
    cold, hit, own = Spread(1234, 1200, 1300), Spread(45.5, 40, 50), Spread(31.5, 30, 33)
    result = serve.Result(4104, 4096, ["disk"], cold, hit, own, Spread(14, -1, 20))
    plot.draw(tmp_path / "plot.svg", *bench_serve.chart(serve.Report(r"$\frac$<b>", 5, [result])))
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()}
    assert {
        r"Time to first token: $\frac$<b>",
        "4096 tokens",
        "kvhal, from disk",
        "1,234",
        "45.5",
        "31.5",
    } <= texts
