"""Start the server, and alternate traffic with checks."""

import random
import re
from collections import Counter
from contextlib import contextmanager

from tests.soak import resources
from tests.soak.judge import Judge
from tests.soak.mistakes import MAX_BODY_BYTES
from tests.soak.names import Name
from tests.soak.questions import MAX_CHOICES
from tests.soak.traffic import Traffic
from tests.soak.versions import Versions
from tests.support.brakes import wait_until
from tests.support.serving import as_a_process

KEY = "soak"
# So few blocks and places for adapters that requests are preempted and wait for room.
_LIMITS = "--num-gpu-blocks-override=40", "--max-loras=3", "--max-cpu-loras=6"
_VARIABLES = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "OMP_WAIT_POLICY": "PASSIVE"}
_GAUGES = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
_LEAST = {"aborts": 20, "preemptions": 1, "adapters replaced": 2, "adapters removed": 2}
_LEAST |= {f"{kind} answers": 20 for kind in ("greedy", "sampled", "beam")}


@contextmanager
def start(model, folder, seed):
    lora_dir, log, rng = folder / "adapters", folder / "server.log", random.Random(f"{seed}/fixed")
    versions = Versions(model, lora_dir / ".versions")  # A link may not lead out of --lora-dir.
    fixed = [Name(f"fixed-{number}", versions.write(rng)) for number in range(3)]
    words = "-m", "tests.soak.counted", "serve", model, "--served-model-name=base", "--api-key", KEY
    words += "--enable-lora", f"--lora-dir={lora_dir}", f"--max-body-bytes={MAX_BODY_BYTES}"
    words += "--lora-modules", *(f"{name.text}={name.meaning.folder}" for name in fixed)
    count_file = folder.resolve() / "objects"
    variables = _VARIABLES | {"SOAK_COUNT_FILE": str(count_file)}
    with as_a_process(log, *words, *_LIMITS, key=KEY, **variables) as server:
        traffic = Traffic(server, versions, [Name("base", None), *fixed], lora_dir, seed)
        with log.open() as lines:
            yield Soak(server, traffic, versions, Judge(model, versions), lines, count_file)


class Soak:
    def __init__(self, server, traffic, versions, judge, log, count_file):
        self._server, self._traffic, self._versions = server, traffic, versions
        self._judge, self._log, self._count_file = judge, log, count_file
        self._failures, self._server_counts = [], {}
        self._warm = self.last = None

    def run_round(self, num_jobs):
        server, answers = self._server, self._traffic.run(num_jobs)
        self._check_idle()
        names, cards = self._traffic.names(), server.call("/v1/models").json["data"]
        listed, expected = sorted(card["id"] for card in cards), sorted(n.text for n in names)
        assert listed == expected, f"/v1/models has {listed}, not {expected}"
        for answer in sorted(answers, key=lambda answer: str(answer.versions)):  # Fewer reloads.
            self._judge.check(answer)
        for name in names[1:]:
            self._judge.check_effect(name.meaning)
        self._versions.delete_all_but({name.meaning for name in names})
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
        # The one other excuse: an entry of --lora-dir changed while its adapter was out of memory.
        assert all(re.search(r"/adapter-\d+' has left memory", cause) for cause in others), others
        num_samples = self._server.metric("request_success_total", finished_reason="error")
        assert num_samples <= num_meant + len(others) * MAX_CHOICES, f"{num_samples} errors"
