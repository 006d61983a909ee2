"""Firewalls that forget idle connections or drop packets, in network namespaces of our own."""

import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
TRIAL = """
ip link set lo up
nft 'add table inet t { chain c { type filter hook input priority 0; ct state invalid drop; }; }'
echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_loose
"""


@pytest.fixture(scope="module")
def play():
    try:
        subprocess.run([*UNSHARE, "sh", "-ec", TRIAL], check=True, capture_output=True, timeout=60)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs network namespaces and nftables: {getattr(error, 'stderr', error)}")

    def run(scene, protocol):
        if protocol == "tls":
            pytest.importorskip("cryptography")
        line = [*UNSHARE, sys.executable, "-m", "tests.firewall", scene, protocol]
        subprocess.run(line, cwd=Path(__file__).parent.parent, check=True, timeout=150)

    return run


def test_a_firewall_forgets_no_line_during_a_pause_or_a_long_call(play):
    play("forgetful", "tls")


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_a_call_whose_packets_are_dropped_goes_on_after_the_timeout(play, protocol):
    play("dropping", protocol)


def test_workers_that_cannot_reach_each_other_are_an_error(play):
    play("parted", "tcp")


def test_a_client_that_is_cut_off_in_a_call_gets_an_error(play):
    play("cut_off", "tcp")
