"""Start the server, and alternate traffic with checks."""

import random
import re
from collections import Counter
from contextlib import ExitStack, contextmanager

from tests.soak import kills, resources
from tests.soak.judge import Judge
from tests.soak.mistakes import MAX_BODY_BYTES
from tests.soak.names import GONE, Name
from tests.soak.traffic import TENANTS, Traffic
from tests.soak.versions import Versions
from tests.support.brakes import wait_until
from tests.support.serving import Endpoint, as_a_process

KEY = "soak"
# So few blocks and places for adapters that requests are preempted and wait for room.
_LIMITS = "--num-gpu-blocks-override=40", "--max-loras=3", "--max-cpu-loras=6"
_LIMITS += ("--max-num-queued-reqs=2900", f"--max-body-bytes={MAX_BODY_BYTES}")
_VARIABLES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "OMP_WAIT_POLICY": "PASSIVE"}
_GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
_LEAST = {"aborts": 20, "preemptions": 1, "adapters replaced": 2, "adapters removed": 2}
_LEAST |= {f"{kind} answers": 20 for kind in ("greedy", "sampled", "beam")}
_LEAST |= {"floods": 1, "half uploads": 1, "kills": 1}


@contextmanager
def start(model, folder, seed):
    with ExitStack() as running:
        yield Soak(model, folder, seed, running)


class Soak:
    def __init__(self, model, folder, seed, running):
        lora_dir, self._rng = folder / "adapters", random.Random(f"{seed}/fixed")
        self._versions = Versions(model, lora_dir / ".versions")  # No link leads out of --lora-dir.
        *fixed, self._flagged = (
            Name(f"fixed-{n}", self._versions.write(self._rng)) for n in range(4)
        )
        self._flag_version, self._folder, self._running = self._flagged.meaning, folder, running
        entries = (f'[[keys]]\nkey = "{key}"\nmodels = "*"\n' for key in (*TENANTS, "flood"))
        (folder / "keys.toml").write_text("".join(entries))
        words = "-m", "tests.soak.counted", "serve", model, "--served-model-name=base", *_LIMITS
        words += "--api-key", KEY, "--api-keys-file", folder / "keys.toml", "--enable-lora"
        words += "--lora-dir", lora_dir, "--state-dir", folder / "state", "--lora-modules"
        self._words = *words, *(f"{n.text}={n.meaning.folder}" for n in (*fixed, self._flagged))
        self._count_file, self._server = folder.resolve() / "objects", Endpoint(None, KEY)
        self._start_server()
        names = [Name("base", None), *fixed]
        self._traffic = Traffic(self._server, self._versions, names, lora_dir, seed)
        self._judge, self._failures, self._server_counts = Judge(model, self._versions), [], {}
        self._warm = self.last = None

    def kill_and_restart(self):
        """Kill the server amid loads, unloads and half uploads. Each name must then mean what was
        last answered with a 200, or what was being asked for."""
        rng, traffic, server = self._rng, self._traffic, self._server
        names = [self._flagged, *(Name(f"killed-{number}") for number in range(3))]
        for upload in traffic.uploads:
            upload.wait_until_settled()
            traffic.ask(rng, upload.name)
            upload.begin(rng, self._versions.write(rng), is_broken=True)
        with kills.changing(server, names, self._versions, rng):
            self._check_failures()
            self._running.close()
        self._start_server()
        for name in *names, *(upload.name for upload in traffic.uploads):
            traffic.ask(rng, name)
        for upload in traffic.uploads:
            upload.finish(self._versions.write(rng))
        for name in names:
            assert server.unload(name.text).status in (200, 404)
        self._flagged = Name(self._flagged.text)
        traffic.counts["kills"] += 1

    def run_round(self, num_jobs):
        server, traffic = self._server, self._traffic
        traffic.run(num_jobs)
        self._check_idle()
        names = [*traffic.names(), *(upload.name for upload in traffic.uploads), self._flagged]
        names = [name for name in names if name.meaning != GONE]
        listed = sorted(card["id"] for card in server.call("/v1/models").json["data"])
        expected = sorted(name.text for name in names)
        assert listed == expected, f"/v1/models has {listed}, not {expected}"
        for answer in sorted(traffic.take_answers(), key=lambda a: str(a.versions)):  # Fewer loads.
            self._judge.check(answer)
        for name in names[1:]:
            self._judge.check_effect(name.meaning)
        possible = {version for name in names for version in Name.watch(name)()}
        self._versions.delete_all_but(possible | {self._flag_version})
        self._check_copies(len(names))
        self._check_failures()
        self._server_counts = {
            "aborts": int(server.metric("request_success_total", finished_reason="abort")),
            "preemptions": int(server.metric("num_preemptions_total")),
            "adapter reads": int(server.metric("lora_load_time_seconds_count", stage="read")),
            "activations": int(server.metric("lora_load_time_seconds_count", stage="activate")),
        }
        self.last = resources.read(server, self._count_file)
        if self._warm:
            if resources.has_grown(self._warm, self.last):
                trimmed = resources.read_after_a_trim(server, self._count_file)
                self.last = self.last._replace(resident_bytes=trimmed.resident_bytes)
            resources.check_flat(self._warm, self.last)

    def end_warm_up(self):
        self._warm = self.last = resources.read_after_a_trim(self._server, self._count_file)

    def missing(self):
        """What the traffic is meant to cause, and has not caused often enough yet."""
        counts = self._traffic.counts + Counter(self._server_counts)
        return [event for event, least in _LEAST.items() if counts[event] < least]

    def summary(self):
        counts = dict(sorted(self._traffic.counts.items())) | self._server_counts
        lines = [f"{count:>8} {event}" for event, count in counts.items()]
        return "\n".join([*lines, f"warm: {self._warm}", f"last: {self.last}"])

    def _start_server(self):
        log, variables = (
            self._folder / "server.log",
            _VARIABLES | {"SOAK_COUNT_FILE": str(self._count_file)},
        )
        started = self._running.enter_context(as_a_process(log, *self._words, **variables))
        self._server.port, self._server.process = started.port, started.process
        self._log = self._running.enter_context(log.open())

    def _check_copies(self, num_names):
        """Deleted folders' copies stay for some seconds, in which a round makes up to 32."""
        copies, most = self._folder / "state" / "adapters", num_names + 32
        wait_until(lambda: len(list(copies.iterdir())) <= most)

    def _check_idle(self):
        def held():
            return {gauge: value for gauge in _GAUGES if (value := self._server.metric(gauge))}

        try:
            wait_until(lambda: not held())
        except AssertionError:
            raise AssertionError(f"with no clients, the server still holds {held()}") from None

    def _check_failures(self):
        """Requests whose clients have left can fail too, so ask the server."""
        logged = self._log.read()
        assert "Traceback" not in logged, logged[logged.find("Traceback") :][:4000]
        self._failures += re.findall(r"Request \S+ failed\. (.*)", logged)
        others = [cause for cause in self._failures if "finite" not in cause]
        num_meant = self._traffic.counts["meant to fail in a step"]
        assert len(self._failures) - len(others) == num_meant, f"not {num_meant} overflows"
        assert not others, others
        num_samples = self._server.metric("request_success_total", finished_reason="error")
        assert num_samples <= num_meant, f"{num_samples} errors"
