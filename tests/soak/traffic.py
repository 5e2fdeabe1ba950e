"""The mix: tenants that ask, leave, flood, make mistakes and change adapters, all at once."""

import itertools
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.soak import hang_ups, mistakes, questions
from tests.soak.names import GONE, SETTLING_SECONDS, FolderName, Name, Slot
from tests.soak.uploads import Upload
from tests.support.serving import check_error, receive

NUM_CLIENTS, NUM_LOADED, NUM_IN_FOLDER, NUM_UPLOADS = 48, 6, 3, 3
TENANTS = "one", "two", "three"  # Their keys. "flood" is another.


class Traffic:
    """The seed fixes every job's choices. Their order in the server is left to chance."""

    def __init__(self, server, versions, fixed, lora_dir, seed):
        """`fixed` has the names that never change, the base model's first."""
        self._server, self._versions, self._lora_dir, self._seed = server, versions, lora_dir, seed
        self._fixed, self._jobs, self._serials = fixed, itertools.count(), itertools.count()
        self.counts, self._counting, self._answers = Counter(), threading.Lock(), []
        rng, kinds = random.Random(seed), [False] * NUM_LOADED + [True] * NUM_IN_FOLDER
        self._slots = [Slot(self._new_name(rng, is_folder)) for is_folder in kinds]
        self.uploads = [
            Upload(lora_dir, f"team/upload-{number}", versions.write(rng))
            for number in range(NUM_UPLOADS)
        ]

    def names(self):
        return [*self._fixed, *(slot.name for slot in self._slots)]

    def take_answers(self):
        answers, self._answers = self._answers, []
        return answers

    def run(self, num_jobs):
        with ThreadPoolExecutor(NUM_CLIENTS) as clients:
            list(clients.map(self._do_job, itertools.islice(self._jobs, num_jobs)))

    def _do_job(self, number):
        rng = random.Random(f"{self._seed}/{number}")
        weights = {self.ask: 8, self._leave: 4, self._err: 3, self._change: 3, self._look: 1}
        weights |= {self._flood: 0.2, self._upload: 0.3}
        [job] = rng.choices(list(weights), list(weights.values()))
        job(rng)

    def ask(self, rng, name=None, meanwhile=None, valid_until=float("inf")):
        name = name or rng.choice(self.names())
        kind, route, body = questions.draw(rng, name.text)
        if meanwhile:  # A stream's first byte says that the request has its adapter.
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        watch, connection = (
            name.watch(),
            self._server.with_key(rng.choice(TENANTS)).send(route, body),
        )
        if meanwhile:
            connection.sock.recv(1, socket.MSG_PEEK)
            begun_with = watch()
            meanwhile()
        reply = receive(connection)
        meanings, chunks = watch(), questions.chunks_of(reply)
        if error := chunks[-1].get("error"):
            assert not meanwhile, (body, error)  # Nothing breaks off a request that has begun.
            assert _may_be_refused(error["code"], name, meanings), (body, meanings, error)
            assert name.text in error["message"], error
            self._count(f"{error['code']}s for adapters that had changed or gone")
            return
        assert reply.status == 200, reply.text
        if time.monotonic() > valid_until:
            return
        versions = [one for one in (begun_with if meanwhile else meanings) if one != GONE]
        choices, usage = questions.join(chunks), chunks[-1]["usage"]
        self._answers.append(questions.Answer(body, versions, choices, usage))
        self._count(f"{kind} answers")

    def _leave(self, rng):
        name, stage = rng.choice(self.names()), rng.choice(hang_ups.STAGES)
        _, route, body = questions.draw(rng, name.text)
        body |= {"max_tokens": 150, "ignore_eos": True, "n": min(body.get("n", 1), 2)}
        body |= {"stream": True} if stage in ("headers", "streaming") else {}
        watch = name.watch()
        status = hang_ups.hang_up(self._server, rng, route, body, stage)
        if status not in (None, 200):
            assert _may_be_refused(status, name, watch()), (body, status)
        self._count("hang-ups")

    def _flood(self, rng):
        """Far more samples than there are rows or blocks for."""
        body = {"model": self._fixed[1].text, "prompt": "a", "n": rng.choice([64, 300])}
        body |= {"max_tokens": 2, "ignore_eos": True}
        reply = self._server.with_key("flood").call(questions.COMPLETE, body)
        assert reply.status == 200, reply.text
        assert reply.json["usage"]["completion_tokens"] == 2 * body["n"]
        self._count("floods")

    def _upload(self, rng):
        upload = rng.choice(self.uploads)
        if upload.lock.acquire(blocking=False):
            upload.wait_until_settled()
            self.ask(rng, upload.name)
            version = self._versions.write(rng)
            valid_until = upload.begin(rng, version)
            if valid_until == float("inf") and rng.random() < 0.3:  # It stalls.
                time.sleep(SETTLING_SECONDS)
            self.ask(rng, upload.name, valid_until=valid_until)
            upload.finish(version)
            upload.lock.release()
            self._count("half uploads")

    def _err(self, rng):
        fails_in_a_step = mistakes.make_one(self._server, rng, self._fixed[-1].text, self._lora_dir)
        self._count("bad requests", *["meant to fail in a step"] * fails_in_a_step)

    def _change(self, rng):
        """Under a request that uses the name, and with another straight after."""
        slot, change = rng.choice(self._slots), rng.choice([self._replace, *[self._retire] * 2])
        with slot.lock:
            name = slot.name
            self.ask(rng, name, meanwhile=lambda: change(rng, slot))
        self.ask(rng, name)

    def _replace(self, rng, slot):
        name, server = slot.name, self._server
        if not name.is_folder and rng.random() < 0.3:
            broken = self._versions.write_broken(rng)
            check_error(server.load(name.text, broken.folder, load_inplace=True), 400, name.text)
            self._count("bad requests")
            return
        if not name.is_folder and rng.random() < 0.3:
            name.expect(abandoned := self._versions.write(rng))
            body = {"lora_name": name.text, "lora_path": str(abandoned.folder)}
            stage = rng.choice(["sent", "waiting"])
            hang_ups.hang_up(server, rng, mistakes.LOAD, body | {"load_inplace": True}, stage)
            self._count("hang-ups")
        name.set(server, self._versions.write(rng))
        self._count("adapters replaced")

    def _retire(self, rng, slot):
        old, slot.name = slot.name, self._new_name(rng, slot.name.is_folder)
        old.remove(self._server)
        self._count("adapters removed")

    def _new_name(self, rng, is_folder):
        text = f"adapter-{next(self._serials)}"
        name = FolderName(self._lora_dir / text) if is_folder else Name(text)
        is_twin = not is_folder and rng.random() < 0.15  # Its removal must spare the other name.
        name.set(self._server, self._fixed[-1].meaning if is_twin else self._versions.write(rng))
        self._count("adapters added")
        return name

    def _look(self, rng):
        reply = self._server.call(rng.choice(["/health", "/metrics", "/v1/models"]))
        assert reply.status == 200, reply.text
        self._count("status requests")

    def _count(self, *events):
        with self._counting:
            self.counts.update(events)


def _may_be_refused(status, name, meanings):
    """A name that is gone is a 404. A new folder that keeps changing has no version to serve."""
    if status == 503:
        return name.is_folder and len(meanings) > 1
    return status == 404 and GONE in meanings
