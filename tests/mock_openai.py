"""A server on loopback that speaks OpenAI's protocol. Its delays move a fake clock."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["The", " North", " Sea"]
PREFILL_S, TOKEN_S = 2, 1


def usage(body, prompt="prompt_tokens", new="completion_tokens"):
    """A prompt has one token for each word."""
    text = body.get("input") or " ".join(message["content"] for message in body["messages"])
    return {prompt: len(text.split()), new: len(WORDS), "total_tokens": len(text.split()) + len(WORDS)}


def chat_chunks(body):
    head = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": body["model"]}
    counts = usage(body)
    yield {**head, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
    for done, word in enumerate(WORDS, 1):
        so_far = {"usage": {**counts, "completion_tokens": done}} if body["model"] == "counting" else {}
        yield {**head, "choices": [{"index": 0, "delta": {"content": word}}], **so_far}
    yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    if body.get("stream_options", {}).get("include_usage"):
        yield {**head, "choices": [], "usage": counts}


def response_events(body):
    yield {"type": "response.created", "response": {"id": "1"}}
    yield from ({"type": "response.output_text.delta", "delta": word} for word in WORDS)
    yield {"type": "response.completed", "response": {"id": "1", "usage": usage(body, "input_tokens", "output_tokens")}}


def answer(path, body):
    if path.endswith("embeddings"):
        data = [{"index": 0, "object": "embedding", "embedding": [1.0, 0.0]}]
        return {"data": data, "model": body["model"], "usage": {"prompt_tokens": 2, "total_tokens": 2}}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "".join(WORDS)}}
    counts = "many" if body["model"] == "garbled" else usage(body)
    return {"id": "1", "object": "chat.completion", "model": body["model"], "choices": [choice], "usage": counts}


@contextlib.contextmanager
def serving(clock):
    """Gives the base URL. A whole answer takes PREFILL_S. A stream's delays are the client's to plant."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if body.get("stream"):
                events = (response_events if self.path.endswith("responses") else chat_chunks)(body)
                text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
            else:
                clock.spend(PREFILL_S)
                text = json.dumps(answer(self.path, body))
            self.send_response(404 if body["model"] == "missing" else 200)
            self.send_header("Content-Type", "text/event-stream" if body.get("stream") else "application/json")
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
