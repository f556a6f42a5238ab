import random

import pytest

from relax_rollout.engines.dispatcher import Dispatcher, Ticket


def dispatcher_on(engines, *tickets):
    dispatcher = Dispatcher()
    dispatcher.accept_on(engines)
    for ticket in tickets:
        dispatcher.add(ticket)
    dispatcher.plan()
    return dispatcher


def test_dispatcher_keeps_sessions_together_and_balances_new_ones():
    tickets = [Ticket(index, session) for index, session in enumerate("aaabcd")]
    dispatcher = dispatcher_on("xy", *tickets)
    assert [ticket.engine for ticket in tickets] == list("xxxyyy")
    for ticket in tickets[3:]:
        dispatcher.remove(ticket)
    dispatcher.accept_on("zxy")
    dispatcher.add(Ticket("a later turn", "b"))
    dispatcher.add(Ticket(9, "e"))
    dispatcher.add(Ticket(0))
    assert [ticket.engine for ticket in dispatcher.plan()] == list("yzx")


def test_dispatcher_trial_does_not_wait_for_a_request_held_for_newer_weights():
    suspect, held = Ticket("p"), Ticket("q", min_version=1)
    dispatcher = dispatcher_on("xy", suspect, held)
    dispatcher.drop("x", crashed=True)
    dispatcher.plan()
    assert (suspect.engine, held.engine) == ("y", None)


def test_dispatcher_suspect_held_for_newer_weights_makes_way():
    suspect = Ticket("p", min_version=1)
    dispatcher = dispatcher_on("xy", suspect)
    dispatcher.drop("x", crashed=True)
    dispatcher.plan()
    dispatcher.add(older := Ticket("q"))
    dispatcher.plan()
    assert (suspect.engine, older.engine) == (None, "y")


@pytest.mark.parametrize("seed", range(40))
def test_dispatcher_each_poison_costs_two_engines_and_everything_else_finishes(seed):
    """Weights advance only when all older requests are done, as in training."""
    rng, poisons = random.Random(seed), {3, 8}
    engines = [f"e{index}" for index in range(rng.randint(1, 3))]
    dispatcher, deaths = dispatcher_on(engines), 0
    arrivals = [[Ticket(prompt, str(prompt), prompt // 4) for _ in range(3)] for prompt in range(12)]
    unfinished, opened = [ticket for group in arrivals for ticket in group], []
    while unfinished:
        version = min(ticket.min_version for ticket in unfinished)
        runnable = [ticket for ticket in opened if ticket.engine and ticket.min_version <= version]
        over = []
        if arrivals and (not runnable or rng.random() < 0.6):
            opened += arrivals[0]
            for ticket in arrivals.pop(0):
                dispatcher.add(ticket)
        elif (ticket := rng.choice(runnable)).prompt in poisons:
            ticket.engine_was_alive, deaths = ticket.isolated, deaths + 1
            engines[engines.index(ticket.engine)] = f"new{deaths}"
            dispatcher.drop(ticket.engine, crashed=True)
            dispatcher.accept_on(engines)
        else:
            over.append(ticket)
        for ticket in over + [ticket for ticket in opened if ticket.prompt in dispatcher.quarantined]:
            dispatcher.remove(ticket, finished=True)
            opened.remove(ticket)
            unfinished.remove(ticket)
        dispatcher.plan()
    assert dispatcher.quarantined == poisons
    assert deaths in (3, 4)  # The two may share their first crash.
