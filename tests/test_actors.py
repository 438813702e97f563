import asyncio
import collections
import concurrent.futures as cf
import os
import resource
import signal
import subprocess
import threading

import numpy as np
import pytest
from support import Counter, alive, all_free, echo, run_script, start_script, wait_for

import ebbtide


def test_calls_run_in_order_even_behind_futures_and_large_values(client):
    log, late = client.actor(Counter), cf.Future()
    values = [0, late, bytes(3_000_000), *range(3, 5000)]
    futures = [log.note(value) for value in values]
    late.set_result(1)
    assert [future.result() for future in futures] == list(range(1, 5001))


def test_an_exception_leaves_the_actor_as_it_was(client):
    counter = client.actor(Counter, start=client.submit(echo, 5))
    failed = counter.add(client.submit(int, "x"))
    assert isinstance(counter.add("x").exception(), TypeError)
    assert isinstance(failed.exception(), ValueError)
    assert counter.add(1).result() == 6
    with pytest.raises(AttributeError, match="no method 'ad'"):
        counter.ad(1)


def test_a_constructor_that_raises_is_not_restarted(client, gate):
    class Broken(Counter):
        def __init__(self):
            raise KeyError(gate.note("no config"))

    with pytest.raises(ebbtide.ActorLost, match=r"(?s)KeyError: 'no config'.*in __init__"):
        client.options(restarts=3).actor(Broken).add(1).result()
    assert len(gate.starts) == 1


def test_handles_go_to_tasks_and_come_back(client):
    counter = client.actor(Counter)
    cf.wait(
        [client.submit(lambda c: [c.add(1) for _ in range(50)] and None, counter) for _ in range(8)]
    )
    assert client.submit(lambda: counter.add(0).result()).result() == 400
    made = client.submit(lambda: ebbtide.Client().actor(Counter, 7)).result()
    assert made.add(1).result() == 8 and client.submit(echo, made).result() == made


def test_threaded_and_async_methods_overlap(client):
    class Threads:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            return self.barrier.wait(20)

    class Tasks:
        def __init__(self):
            self.loop, self.barrier = asyncio.get_running_loop(), asyncio.Barrier(3)

        async def meet(self):
            return await self.barrier.wait()

    for cls in (Threads, Tasks):
        actor = client.options(concurrency=3).actor(cls)
        assert sorted(f.result() for f in [actor.meet() for _ in range(6)]) == [0, 0, 1, 1, 2, 2]


def test_async_methods_take_turns_by_default(client):
    class Slow:
        inside = 0

        async def enter(self):
            self.inside += 1
            await asyncio.sleep(0)
            self.inside -= 1
            return self.inside

    actor = client.actor(Slow)
    assert {future.result() for future in [actor.enter() for _ in range(300)]} == {0}


def test_names_and_detached_actors(shared_cluster, client):
    with shared_cluster.client() as creator:
        kept = creator.options(name="kept", detached=True).actor(Counter, 1)
        owned = creator.options(name="owned").actor(Counter).pid().result()
        with pytest.raises(ValueError, match="'kept' already exists"):
            creator.options(name="kept").actor(Counter)
        kept.add(1)
    wait_for(lambda: not alive(owned))
    with pytest.raises(LookupError, match="no actor named 'owned'"):
        client.get_actor("owned")
    kept = client.get_actor("kept")
    assert kept.add(1).result() == 3
    assert kept.run(lambda: ebbtide.Client().submit(abs, -1).result()).result() == 1
    client.kill(kept)
    assert client.options(name="kept").actor(Counter).add(1).result() == 1


def test_kill_takes_subprocesses_and_fails_calls(client, gate):
    actor = client.options(cpu=1, restarts=5).actor(Counter)
    child = actor.run(lambda: subprocess.Popen(["sleep", "600"]).pid).result()
    running, queued = actor.run(gate.hold), actor.add(1)
    gate.wait_for(1)
    client.kill(actor)
    for future in (running, queued, actor.add(1)):
        with pytest.raises(ebbtide.ActorLost, match="it was killed"):
            future.result()
    wait_for(lambda: not alive(child) and all_free(client))


def test_killing_an_actor_whose_lease_is_in_flight_leaves_nothing_charged(client):
    for _ in range(100):
        client.kill(client.options(cpu=0.5).actor(Counter))
    wait_for(lambda: all_free(client))
    assert not client.status().actors


def test_a_restart_is_visible_and_reruns_nothing(client, gate):
    counter = client.options(restarts=2).actor(Counter, 10)
    assert counter.add(1).result() == 11
    with pytest.raises(ebbtide.ActorLost, match=r"may have run.*SIGKILL"):
        counter.run(gate.crash).result()
    assert counter.add(1).result() == 11 and len(gate.starts) == 1

    pid = counter.pid().result()
    os.kill(pid, signal.SIGKILL)  # While idle, so no call is there to fail.
    wait_for(lambda: not alive(pid) and "running on" in client.why(counter))
    with pytest.raises(ebbtide.ActorLost, match="SIGKILL"):
        counter.add(1).result()
    assert counter.add(1).result() == 11

    counter.run(os._exit, 3).exception()
    with pytest.raises(ebbtide.ActorLost, match="exited with code 3"):
        counter.add(1).result()


def test_an_actor_on_a_silent_node_restarts_only_once_that_is_dead(standing):
    standing.head("heartbeat_timeout = 1")
    first = standing.node()
    with standing.client() as client:
        wait_for(client.nodes)
        counter = client.options(restarts=1).actor(Counter)
        old = counter.node().result()
        standing.node()
        first.send_signal(signal.SIGSTOP)
        assert isinstance(counter.add(1).exception(), ebbtide.ActorLost)
        assert f"certain that {old} has stopped" in client.why(counter)
        first.kill()
        assert counter.node().result() != old


def test_cancelling_a_queued_call_to_an_actor(client, gate):
    counter = client.actor(Counter)
    cf.wait([counter.add(0) for _ in range(100)])
    running, queued, last = counter.run(gate.hold), counter.add(100), counter.add(1)
    gate.wait_for(1)
    assert client.cancel(queued) and client.cancel(running)
    client.submit(echo, 1).result()  # On the same connection, so the node has heard the cancels.
    gate.open()
    assert last.result() == 1 and queued.cancelled()


def test_prints_reach_the_caller(client, capsys):
    class Talker:
        def __init__(self):
            print("made")

        def __call__(self, text):
            print(text)

    client.actor(Talker)("called").result()
    assert capsys.readouterr().out == "made\ncalled\n"


def test_placement(start):
    _, client = start(3, cpu=4)

    def nodes(view, count):
        return sorted(
            collections.Counter(view.actor(Counter).node().result() for _ in range(count)).values()
        )

    assert nodes(client, 9) == [3, 3, 3]
    assert nodes(client.options(cpu=0.5), 4) == [4]
    assert nodes(client.options(cpu=0.25, placement="spread"), 6) == [2, 2, 2]

    def near(cpu):
        actor = ebbtide.Client().options(cpu=cpu, placement="local").actor(Counter)
        return actor.node().result() == ebbtide.context().node_id

    for node in client.nodes():
        assert client.options(node=node.id).submit(near, 0).result()
    fullest = min(client.nodes(), key=lambda node: node.free["cpu"])
    assert not client.options(node=fullest.id, cpu=0.25).submit(near, 3).result()


def test_s7_fractional_actors_fit_exactly(start):
    _, client = start(1, cpu=4)
    actors = [client.options(cpu=0.7).actor(Counter) for _ in range(6)]
    assert [actor.add(1).result() for actor in actors[:5]] == [1] * 5
    assert "the most free" in client.why(actors[5])
    client.kill(actors[0])
    assert actors[5].add(1).result() == 1


def test_s8_an_actor_that_can_never_fit(client):
    with pytest.raises(ebbtide.Unschedulable, match="1 GPU: the most on offer is 0 GPU"):
        client.options(gpu=1).actor(Counter).add(1).result()


def test_work_that_actors_leave_no_room_for_is_reported(client):
    actor = client.options(cpu=2, name="hog").actor(Counter)
    actor.add(1).result()
    with pytest.warns(ebbtide.SchedulingWarning, match="held by actor Counter 'hog'") as warned:
        future = client.submit(echo, 1)
        wait_for(lambda: len(warned))
    assert "'hog'" in client.why(future)
    client.kill(actor)
    assert future.result() == 1


def test_a_movable_actor_runs_every_call_once_and_in_order(start):
    cluster, client = start(2, cpu=1)
    counter, other = client.options(movable=True, cpu=1).actor(Counter), cluster.client()
    counter.keep(bytes(2_000_000)).result()
    futures = []
    for _ in range(4):
        origin = counter.node().result()
        futures += [counter.add(1) for _ in range(3000)]
        drained = other.drain(origin)
        while not drained.done():
            futures.append(counter.add(1))
            futures[-20].result()
        assert drained.result().moved == 1 and counter.node().result() != origin
    assert [future.result() for future in futures] == list(range(1, len(futures) + 1))


def test_a_move_gets_a_node_even_at_the_maximum(start):
    _, client = start(1)
    counter = client.options(movable=True).actor(Counter, 5)
    assert client.drain(counter.node().result()).result().moved == 1
    assert counter.add(1).result() == 6


class Unloadable:
    def __reduce__(self):
        return int, ("boom",)


@pytest.mark.parametrize(
    ("state", "why"), [(threading.Lock, "cannot pickle"), (Unloadable, "boom")]
)
def test_an_actor_that_cannot_move_stays_and_says_why(start, state, why):
    _, client = start(2, cpu=1)
    counter = client.options(movable=True).actor(Counter, 5)
    counter.make(state).result()
    origin = counter.node().result()
    with pytest.warns(ebbtide.SchedulingWarning, match=why) as warned:
        drained = client.drain(origin)
        wait_for(lambda: len(warned))
    assert why in client.why(counter) and why in client.why(origin)
    assert (counter.add(1).result(), counter.node().result()) == (6, origin)
    counter.keep(None).result()
    assert client.drain(origin).result() == drained.result()
    assert counter.add(1).result() == 7


def test_an_actor_with_unsettled_futures_moves_once_they_settle(start, gate):
    _, client = start(2, cpu=1)
    counter = client.options(movable=True).actor(Counter)
    origin = counter.node().result()
    [elsewhere] = [node.id for node in client.nodes() if node.id != origin]
    counter.run(
        lambda: ebbtide.Client().options(node=elsewhere).submit(gate.hold) and None
    ).result()
    drained = client.drain(origin)
    wait_for(lambda: "have not finished" in client.why(counter))
    gate.open()
    assert drained.result().moved == 1


def test_any_other_actor_holds_its_node_until_a_deadline(start):
    cluster, client = start(min_nodes=2, max_nodes=2, cpu=1, idle_timeout=0)
    counter = client.options(name="anchor").actor(Counter)
    home = counter.node().result()
    cluster.scale(0)
    wait_for(lambda: [node.id for node in client.status().nodes] == [home])
    assert client.nodes()[0].state == "ready" and "'anchor'" in client.why(home)
    client.drain(home)
    assert "not movable" in client.why(home) and counter.add(1).result() == 1
    client.drain(home, deadline=0).result()
    with pytest.raises(ebbtide.ActorLost, match="deadline of its drain"):
        counter.add(1).result()


def test_an_actor_ends_with_its_killed_owner(shared_cluster, client, tmp_path):
    source = """
        import os, sys, ebbtide
        class Idle:
            def pid(self): return os.getpid()
        client = ebbtide.Client(sys.argv[1], token=sys.argv[2])
        def make(): return ebbtide.Client().options(cpu=1).actor(Idle).pid().result()
        print(client.submit(make).result())
        input()
    """
    script = start_script(tmp_path, source, shared_cluster.address, shared_cluster.token)
    pid = int(script.stdout.readline())
    script.kill()
    script.communicate()
    wait_for(lambda: not alive(pid) and all_free(client))


def test_classes_of_a_script_survive_a_move(tmp_path):
    source = """
        import dataclasses, ebbtide
        @dataclasses.dataclass
        class Point:
            x: int
        class Holder:
            def __init__(self, point): self.point = point
            def get(self): return self.point, ebbtide.context().node_id
        client = ebbtide.LocalCluster(2).client()
        holder = client.options(movable=True).actor(Holder, client.put(Point(1)))
        client.drain(holder.get().result()[1]).result()
        assert holder.get().result()[0] == Point(1)
    """
    run_script(tmp_path, source)


def test_options_that_do_not_apply_are_refused(client):
    with pytest.raises(TypeError, match="restarts option does not apply to tasks"):
        client.options(restarts=1).submit(echo, 1)
    with pytest.raises(TypeError, match="timeout option does not apply to actors"):
        client.options(timeout=1).actor(Counter)
    with pytest.raises(TypeError, match="from a class"):
        client.actor(Counter())
    for options in (
        {"concurrency": 0},
        {"name": ""},
        {"movable": "yes"},
        {"gpu": 1.5},
        {"name": "\udcff"},
    ):
        with pytest.raises((TypeError, ValueError)):
            client.options(**options)


class Mailbox:
    def __init__(self):
        self.letter = None

    async def get(self):
        while self.letter is None:
            await asyncio.sleep(0.005)
        return self.letter

    async def put(self, letter):
        self.letter = letter

    async def tick(self):
        self.ticking = asyncio.ensure_future(self.get())

    async def node(self):
        return ebbtide.context().node_id


def test_a_move_does_not_deadlock_calls_that_wait_for_later_ones(start):
    _, client = start(2, cpu=1)
    mailbox = client.options(movable=True, concurrency=2).actor(Mailbox)
    waiting = mailbox.get()
    drained = client.drain(mailbox.node().result())
    wait_for(lambda: "moves to" in client.why(mailbox))
    mailbox.put("hello").result(20)
    assert waiting.result() == "hello" and drained.result().moved == 1


def test_an_actor_is_not_moved_from_under_its_background_tasks(start):
    _, client = start(2, cpu=1)
    mailbox = client.options(movable=True).actor(Mailbox)
    mailbox.tick().result()
    client.drain(mailbox.node().result())
    wait_for(lambda: "it has asyncio tasks" in client.why(mailbox))


def test_no_argument_resets_class_attributes_or_globals_even_after_a_move(tmp_path):
    source = """
        import ebbtide
        SEEN = []

        class Item:
            count = 0

        class Registry:
            def add(self, item):
                Item.count += 1
                SEEN.append(1)
                return Item.count, len(SEEN), ebbtide.context().node_id, Item()

        with ebbtide.LocalCluster(2, cpu=1) as cluster, cluster.client() as client:
            actor = client.options(movable=True).actor(Registry)
            for _ in range(2):
                for argument in (None, Item(), Registry()):
                    Item.count -= 100
                    count, seen, node, item = actor.add(argument).result()
                    print(count, seen, type(item) is Item)
                if count == 3:
                    client.drain(node).result()
    """
    assert run_script(tmp_path, source) == "".join(f"{n} {n} True\n" for n in range(1, 7))


def test_an_actor_keeps_more_large_arguments_than_it_may_open_files(client):
    class Hoard(list):
        def __init__(self):
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

        def sums(self):
            return [array.sum() for array in self]

    hoard = client.actor(Hoard)
    for value in range(140):
        array = np.full(140_000, value)
        hoard.append(client.put(array) if value % 2 else array).result()
    assert hoard.sums().result() == [140_000 * value for value in range(140)]
