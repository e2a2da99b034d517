"""Seeded fleets, with and without nodes that kill jobs."""

import random

from gputui.core.job_records import JobRecord, JobStatus
from gputui.history.batch_or_site import ERROR_RATE
from gputui.history.lemons import find_lemons

NODES = [f"n{n:02}" for n in range(64)]


def ended(number, nodes, died, hours=1.0, user="bo", name="train"):
    status = JobStatus.FAILED if died else JobStatus.COMPLETED
    return JobRecord(str(number), user, name, tuple(nodes), status, 1, 1 + hours * 3600)


def month(seed, lemons=(), jobs=1500):
    """Low nodes are used most. Users' bugs end jobs at once, and hardware at any time."""
    chance, records = random.Random(seed), []
    bugs = {f"u{n}": chance.uniform(0, 0.15) for n in range(12)}
    for number in range(jobs):
        user, width = chance.choice(list(bugs)), chance.choice([1, 1, 1, 2, 4, 8])
        first = int(chance.random() ** 1.5 * (len(NODES) - width + 1))
        nodes, hours = NODES[first : first + width], chance.lognormvariate(1, 1)
        fails_after = chance.expovariate(0.002 * width + 0.3 * len(set(lemons) & set(nodes)))
        if chance.random() < bugs[user]:
            fails_after = 0.01
        name = f"job{chance.randrange(20)}"
        records.append(
            ended(number, nodes, fails_after < hours, min(hours, fails_after), user, name)
        )
    return records


def test_fleets_with_no_lemon_accuse_no_more_often_than_the_stated_rate():
    accusing = sum(bool(find_lemons(month(seed, jobs=600))) for seed in range(200))
    print(f"{accusing} of 200 fleets")
    assert accusing <= ERROR_RATE * 200


def test_planted_lemons_are_found_and_their_neighbours_are_not():
    found = [{each.node for each in find_lemons(month(seed, ["n09", "n30"]))} for seed in range(20)]
    assert found == [{"n09", "n30"}] * 20


def test_a_script_that_crashes_again_and_again_on_one_node_accuses_no_node():
    loop = [ended(n, ["n40"], True, 0.01, name="typo") for n in range(60)]
    assert find_lemons(month(1) + loop) == []
    works_elsewhere = [ended(n, [NODES[n]], False, name="typo") for n in range(30)]
    assert [each.node for each in find_lemons(month(1) + loop + works_elsewhere)] == ["n40"]


def test_nodes_that_always_run_together_are_named_together():
    pairs = [ended(n, NODES[2 * (n % 8) :][:2], n % 8 == 3) for n in range(160)]
    assert [each.node for each in find_lemons(pairs)] == ["n06", "n07"]
