"""The pages of a vLLM server on which every prompt is stored and hits, so that reports come out whole.

It serves only to show their keys. tests/operator runs the same commands against real vLLM.
"""

import contextlib
import http.server
import json
import threading

CHUNK = 256
LOGPROBS = {"tokens": ["a"], "top_logprobs": [{"a": -1.0}]}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/v1/models":
            self.reply(json.dumps({"data": [{"id": "tiny", "max_model_len": 1024}]}))
            return
        figures = {
            'chunk_tokens{engine="0"}': CHUNK,
            'namespace_info{engine="0",identity="0123456789ab tiny"}': 1,
            'stored_tokens_total{engine="0"}': sum(map(len, self.server.stored)),
            'restored_tokens_total{engine="0",tier="memory"}': self.server.restored_tokens,
            'looked_up_tokens_total{engine="0"}': self.server.looked_up_tokens,
        }
        self.reply("".join(f"vllm:kvhal_{name} {value}\n" for name, value in figures.items()))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/reset_prefix_cache":
            server.on_device.clear()
            self.reply('{"success": true}')
            return
        prefix = tuple(body["prompt"][: (len(body["prompt"]) - 1) // CHUNK * CHUNK])
        cached_tokens = len(prefix) * (prefix in server.stored)
        if prefix not in server.on_device:
            server.looked_up_tokens += len(prefix)
            server.restored_tokens += cached_tokens
        server.stored.add(prefix)
        server.on_device.add(prefix)
        usage = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
        self.reply(f"data: {json.dumps({'choices': [{'logprobs': LOGPROBS}], 'usage': usage})}\n\n")

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.stored, server.on_device, server.restored_tokens, server.looked_up_tokens = set(), set(), 0, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
