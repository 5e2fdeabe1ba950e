"""A short run of `make soak`."""

import pytest

from tests.soak import rounds

JOBS_IN_A_ROUND, MAX_ROUNDS = 100, 10


@pytest.mark.slow
def test_mixed_traffic_gets_pefts_answers_and_leaves_nothing_behind(model, tmp_path):
    with rounds.start(model, tmp_path, seed=0) as soak:
        soak.run_round(JOBS_IN_A_ROUND)
        soak.kill_and_restart()
        for _ in range(2):
            soak.run_round(JOBS_IN_A_ROUND)
        soak.end_warm_up()
        for _ in range(MAX_ROUNDS):  # How many hang-ups come in time to abort is up to chance.
            soak.run_round(JOBS_IN_A_ROUND)
            if not soak.missing():
                break
        assert not soak.missing(), soak.summary()
