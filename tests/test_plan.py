import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gencallbacks._plan import Job, Plan


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(0, 30), st.integers(4, 9), st.integers(0, 2**40))
def test_each_job_trains_on_one_member_of_each_pair(n, spare, runs, seed):
    plan = Plan(2 * n + spare, n, runs, 11, 2, seed)
    assert len(np.unique(plan.pool())) == 2 * n
    assert len({job.name for job in plan.jobs()}) == runs + 11 + 8
    for job in plan.jobs():
        assert ((plan.pool() == plan.subset(job)[:, None]).sum(axis=1) == 1).all()
        base = Job("run", job.run)
        if job.kind == "twin":
            assert np.sum(plan.subset(job) != plan.subset(base)) == 1
            assert plan.seed_of(job) == plan.seed_of(base)
        if job.kind == "repeat":
            assert np.array_equal(plan.subset(job), plan.subset(base))
            assert plan.seed_of(job) != plan.seed_of(base)


def test_coins_are_fair_and_not_balanced_across_runs():
    plan = Plan(8000, 4000, 16, 0, 0, 0)
    heads = np.sum([plan.coins(job) for job in plan.jobs()], axis=0)
    assert abs(heads.mean() - 8) < 0.1
    assert abs(heads.var() - 4) < 0.3


def test_more_runs_change_no_earlier_run():
    few, many = Plan(100, 40, 4, 2, 1, 3), Plan(100, 40, 9, 2, 1, 3)
    assert set(few.jobs()) < set(many.jobs())
    assert all(np.array_equal(few.subset(job), many.subset(job)) for job in few.jobs())
