"""Putting a model back never takes away what belongs to the program, to its other threads or to a database."""

import asyncio
import functools
import logging
import sqlite3
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from types import ModuleType

import pytest
import torch
from torch import nn

import graphprof

doors = pytest.mark.parametrize(
    "door", [graphprof.summary, functools.partial(graphprof.profile, repeats=2)], ids=["summary", "profile"]
)
TEXT = "Where is Paris?"
NOTEBOOK = """
RESULTS, ANSWERS, calls = [], {}, 0

class Evaluation:
    audit = []

    def predict(self, text):
        global calls
        calls += 1
        RESULTS.append((text, "France"))
        ANSWERS[text] = "France"
        self.audit.append({"asked": text})
"""


@doors
def test_results_that_the_program_collects_in_its_variables_stay(door):
    notebook = ModuleType("notebook")
    exec(NOTEBOOK, vars(notebook))
    door(notebook.Evaluation(), TEXT)
    assert len(notebook.RESULTS) == len(notebook.Evaluation.audit) == notebook.calls
    assert notebook.ANSWERS == {TEXT: "France"}


class Chat:
    """`meanwhile` is called once, in the first run."""

    def __init__(self, meanwhile):
        super().__init__()
        self.sessions, self.log, self.meanwhile = {}, [], iter([meanwhile])

    def remember(self, user):
        self.sessions[user] = TEXT
        self.log.append((user, TEXT))

    def forward(self, text):
        self.remember("ours")
        for wait in self.meanwhile:
            wait()


class ChatModule(Chat, nn.Module): ...


@contextmanager
def in_a_server(job, kind):
    """Between requests, it runs only the standard library's code."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            job()
            workers.append(threading.current_thread())
            self.send_error(404)

        def log_message(self, *args): ...

    def request():
        with pytest.raises(OSError, match="404"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}")
        if workers[0] is not thread:
            workers[0].join()

    with kind(("127.0.0.1", 0), Handler) as server:
        workers, thread = [], threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield request
        finally:
            server.shutdown()


@contextmanager
def queued_in_a_pool(job):
    go, busy = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (busy.set(), go.wait()))
        busy.wait()
        future = pool.submit(job)
        yield lambda: (go.set(), future.result())


@contextmanager
def on_a_timer(job):
    go, timer = threading.Event(), threading.Timer(None, job)
    timer.finished.wait = go.wait
    timer.start()
    yield lambda: (go.set(), timer.join())


@contextmanager
def in_uvloop(job):
    """Its thread stays in one call of the standard library."""
    loop, entered = pytest.importorskip("uvloop").new_event_loop(), threading.Event()
    loop.call_soon(entered.set)
    loop.job, thread = job, threading.Thread(target=loop.run_forever)
    thread.start()
    entered.wait()
    while sys._current_frames()[thread.ident].f_code.co_name != "run":
        time.sleep(0.001)

    async def request():
        loop.job()

    try:
        yield lambda: asyncio.run_coroutine_threadsafe(request(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


BESIDE = {
    "uvloop": in_uvloop,
    "a server": functools.partial(in_a_server, kind=HTTPServer),
    "a thread for each request": functools.partial(in_a_server, kind=ThreadingHTTPServer),
    "a pool": queued_in_a_pool,
    "a timer": on_a_timer,
}


@doors
@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize("cls", [Chat, ChatModule])
def test_what_another_request_stores_meanwhile_stays(door, beside, cls):
    chat = cls(lambda: let_it_run())
    with BESIDE[beside](lambda: chat.remember("theirs")) as let_it_run:
        gaps = door(chat, TEXT).totals.gaps
    assert (chat.sessions["theirs"], chat.log.count(("theirs", TEXT))) == (TEXT, 1)
    assert any(gap.kind == "changed_model" and ".sessions" in gap.text for gap in gaps)


@doors
def test_a_logging_handler_and_metrics_keep_their_records(door):
    prometheus = pytest.importorskip("prometheus_client")

    class Collecting(logging.Handler):
        def emit(self, record):
            self.messages.append(record.getMessage())

    class Service:
        def predict(self, text):
            self.logger.warning(text)
            self.requests.labels("ok").inc()
            calls.append(self.net(torch.ones(2)).shape)

    service, registry, calls = Service(), prometheus.CollectorRegistry(), []
    service.net, service.logger, service.handler = nn.Linear(2, 2), logging.Logger("audit"), Collecting()
    service.requests = prometheus.Counter("requests", "", ["status"], registry=registry)
    service.handler.messages = []
    service.logger.addHandler(service.handler)
    assert door(service, TEXT).totals.gaps == ()
    assert registry.get_sample_value("requests_total", {"status": "ok"}) == len(service.handler.messages) == len(calls)


@doors
def test_a_pipeline_stays_in_step_with_its_helpers_database(door):
    class Table:
        def insert(self, rows):
            self.connection.executemany("insert into answers values (?, ?)", rows)

    class Service:
        def predict(self, text):
            self.last_id += 1
            self.table.insert([*self.pending, (self.last_id, text)])
            self.pending.clear()

    service = Service()
    service.table, service.pending, service.last_id = Table(), [(1, "older")], 1
    with closing(sqlite3.connect(":memory:")) as service.table.connection:
        service.table.connection.execute("create table answers (id integer primary key, text)")
        assert "changed_model" in [gap.kind for gap in door(service, TEXT).totals.gaps]
        service.predict("a real request")
        assert service.table.connection.execute("select count(*) from answers").fetchone() == (service.last_id,)
