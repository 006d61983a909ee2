"""What `dask_internals.ucx_loopback` assumes. `launch/test_ucx.py` tries it from another host."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("distributed_ucxx"), reason="needs UCX")

# UCX reads its settings once, so the listener needs a process of its own.
LISTEN = """
import asyncio, os, socket, sys, psutil
from distributed.comm import listen
import mgdense.runtime.dask_internals.ucx_loopback

async def main():
    async with listen(sys.argv[1] + "://127.0.0.1:0", print) as listener:
        import ucxx
        (fd,) = (x.fd for x in psutil.Process().net_connections() if x.laddr.port == listener.port)
        with socket.socket(fileno=os.dup(fd)) as sock:
            device = sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).strip(b"\\0")
        scheme = listener.contact_address.partition(":")[0]
        print(scheme, device.decode(), ucxx.get_config()["NET_DEVICES"])

asyncio.run(main())
"""


@pytest.mark.parametrize("scheme", ["ucx", "ucxx"])
def test_a_registered_back_end_makes_the_listener_whose_start_opens_ucx_and_a_tcp_socket(scheme):
    said = subprocess.check_output([sys.executable, "-c", LISTEN, scheme], text=True, timeout=120)
    assert said.splitlines()[-1].split() == [scheme, "lo", "lo"]
