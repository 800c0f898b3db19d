import argparse
import socket

import uvloop

from gateway.cli.signals import stop_requested
from gateway.server.sockets import listen, parse_listen_flag, raise_open_file_limit
from gateway.simulator.behaviour import FAULTS
from gateway.simulator.server import Simulator


def run(arguments: argparse.Namespace) -> int:
    raise_open_file_limit()
    uvloop.run(_simulate(listen(parse_listen_flag(arguments.listen), "--listen")))
    return 0


async def _simulate(listener: socket.socket) -> None:
    stop = stop_requested()
    async with Simulator().serving(listener) as simulator:
        print(f"Simulating a provider at {simulator.url}/v1")
        print("A request's model picks what happens, as in `healthy,pace=50ms` or `stall,after=5,times=1`:\n")
        print("\n".join(f"  {name:14}{meaning}" for name, meaning in FAULTS.items()), flush=True)
        await stop.wait()
