"""`ebbtide manager check`: one node and one task, on a head of its own that holds nothing else."""

import asyncio
import os
import platform
import time
from collections.abc import Callable

import uvloop
from msgspec import structs

from ebbtide.api import service
from ebbtide.api.client import Client
from ebbtide.api.config import LOCAL, HeadConfig, ManagerConfig
from ebbtide.head import records
from ebbtide.model.errors import EbbtideError
from ebbtide.model.nodes import NodeState
from ebbtide.model.status import Status
from ebbtide.wire import addresses, tls, tokens

_POLL_S = 0.1
CLEAN_UP_S = 180.0


def rehearse(config: ManagerConfig, listen: str | None, say: Callable[[str], None]) -> None:
    """Raises, saying what failed. Whatever was launched is stopped either way."""
    listen = listen or ("127.0.0.1:0" if config.provider == LOCAL else "0.0.0.0:0")
    try:
        uvloop.run(_rehearse(config, listen, say))
    except EbbtideError as error:
        raise EbbtideError(f"{config.name}: {error}") from None


async def _rehearse(config: ManagerConfig, listen: str, say: Callable[[str], None]) -> None:
    cluster, token = service.new_cluster(), tokens.new_token("admin")
    provider = config.make_provider(cluster.id, trial=True)
    try:
        await asyncio.wait_for(provider.check(), provider.cadence.call_timeout_s)
    except Exception as error:
        reason = str(error) or repr(error)
        raise EbbtideError(f"the {config.provider} provider cannot be used: {reason}") from None
    finally:
        await provider.close()
    say(f"{config.name}: the {config.provider} provider answers")
    listener, (context, pin) = addresses.listen(listen), tls.serving(tls.generate())
    local = addresses.reachable(addresses.of(listener), via="localhost")
    one = structs.replace(config, min_nodes=1, max_nodes=1, spare_nodes=0, head_address=None)
    state = records.State({"": cluster}, token={token.id: records.Token("admin", token.verifier)})
    stop, trigger = os.pipe()
    trial = service.Service(HeadConfig([one]), listener, state, None, stop, context, pin)
    trial.trial, trial.stop_timeout_s = True, CLEAN_UP_S
    say(f"{config.name}: launching a node that must reach {trial.advertised} (see --listen)")
    head = asyncio.create_task(service.serve(trial))
    try:
        await asyncio.to_thread(_try_node, config.name, local, str(token._replace(pin=pin)), say)
    except EbbtideError as error:
        if f"cannot reach {trial.advertised}" not in str(error):
            raise
        advice = "give --listen HOST:PORT, with an address that nodes can reach"
        raise EbbtideError(f"{error}; {advice}") from None
    finally:
        os.close(trigger)
        ending = await head
        os.close(stop)
    if not ending.planned:
        raise EbbtideError(ending.reason)
    say(f"{config.name}: the node has been stopped")


def _try_node(name: str, address: str, token: str, say: Callable[[str], None]) -> None:
    started, said = time.monotonic(), None
    with Client(address, token=token) as client:
        while not _joined(status := client.status()):
            if error := status.managers[0].error:
                raise EbbtideError(error)
            if (delay := status.managers[0].delay) and delay != said:
                say(f"{name}: waiting: {(said := delay)}")
            time.sleep(_POLL_S)
        booted = time.monotonic() - started
        host = client.options(cpu=0, retries=0).submit(platform.node).result()
        say(f"{name}: it joined after {booted:.1f} s, and ran a task on {host}")


def _joined(status: Status) -> bool:
    return any(node.state is NodeState.READY for node in status.nodes)
