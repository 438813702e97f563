"""Classes of a script, which travel by value."""

import collections
import gc
import weakref

import pytest
from support import echo, run_script, wait_for

PRELUDE = """
        import enum, functools, ebbtide
        client = ebbtide.LocalCluster(cpu=1).client()
        call = lambda *given: client.submit(*given).result()
"""
SCRIPTS = {
    "a result never changes the caller's class": """
        RATE = 1
        class Item:
            label = "old"
            def price(self):
                return 10 * RATE
        class Store(list):
            pass
        store = client.actor(Store)
        call(lambda: store.append(Item()).result())
        RATE, Item.label = 5, "new"
        item = store.pop().result()
        assert (type(item), item.price(), Item().price(), Item.label) == (Item, 50, 50, "new")
    """,
    "a function shares its globals with its classes, whatever ran before": """
        SCALE = 1
        class Model:
            def predict(self, x):
                return SCALE * x
        def run(scale, model=None):
            global SCALE
            SCALE = scale
            return (model or Model()).predict(2)
        assert call(run, 10) == 20
        assert call(lambda: Model().predict(2)) == 2
        assert (call(run, 3), call(run, 4, Model()), call(run, 5)) == (6, 8, 10)
    """,
    "a function keeps its globals between calls that pass an instance": """
        CALLS = []
        class Item:
            pass
        def count(item):
            CALLS.append(isinstance(item, Item))
            return sum(CALLS)
        call(id, Item())  # Pickling a first instance leaves a note on the class, and so changes it.
        assert [call(count, Item()) for _ in range(3)] == [1, 2, 3]
    """,
    "a changed class is never stale, even beside an older instance": """
        class Item:
            rate = 1
        old = client.put(Item())
        rate_of, named = lambda item: item.rate, lambda item: Item.rate
        assert call(rate_of, Item()) == call(named, old) == 1
        Item.rate = 2
        assert call(rate_of, Item()) == call(named, old) == call(rate_of, Item()) == 2
    """,
    "members of an enum keep their attributes": """
        class Planet(enum.Enum):
            EARTH = 5.97, 6.37
            def __init__(self, mass, radius):
                self.mass = mass
        assert call(lambda planet: (planet.mass, planet), Planet.EARTH) == (5.97, Planet.EARTH)
    """,
    "a cached property": """
        class Circle:
            @functools.cached_property
            def area(self):
                return [Circle]
        assert call(lambda circle: circle.area is circle.area and circle.area, Circle()) == [Circle]
    """,
}


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_script(case, tmp_path):
    assert run_script(tmp_path, PRELUDE + SCRIPTS[case] + "    print('done')") == "done\n"


def test_a_local_class_lasts_until_its_calls_return(client, gate):
    held = client.options(cpu=2).submit(gate.hold)
    gate.wait_for(1)
    futures = [client.submit(echo, collections.namedtuple("Row", "n")(n)) for n in range(1500)]
    gc.collect()
    gate.open()
    assert [future.result().n for future in futures] == list(range(1500)) and held.done()


def test_a_class_keeps_no_shared_value_alive(client):
    def use(shared):
        class Reader:
            def read(self):
                return shared

        return client.submit(lambda reader: reader.read(), Reader()).result()

    shared = client.put(b"value")
    watch = weakref.ref(shared)
    assert use(shared) == b"value"
    del shared
    wait_for(lambda: gc.collect() is not None and watch() is None)
