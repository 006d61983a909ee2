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
def run_scenario():
    try:
        subprocess.run([*UNSHARE, "sh", "-ec", TRIAL], check=True, capture_output=True, timeout=60)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs network namespaces and nftables: {getattr(error, 'stderr', error)}")

    def run(scenario, protocol):
        if protocol == "tls":
            pytest.importorskip("cryptography")
        line = [*UNSHARE, sys.executable, "-m", "tests.runtime.client.firewall", scenario, protocol]
        subprocess.run(line, cwd=Path(__file__).parents[3], check=True, timeout=150)

    return run


def test_a_firewall_forgets_no_connection_during_a_pause_or_a_long_call(run_scenario):
    run_scenario("idle_timeout", "tls")


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_a_call_whose_packets_are_dropped_goes_on_after_the_timeout(run_scenario, protocol):
    run_scenario("dropping", protocol)


def test_workers_that_cannot_reach_each_other_are_an_error(run_scenario):
    run_scenario("partitioned", "tcp")


def test_a_client_that_is_cut_off_in_a_call_gets_an_error(run_scenario):
    run_scenario("cut_off", "tcp")


def test_a_loop_whose_workers_cannot_reach_each_other_runs_step_by_step(run_scenario):
    run_scenario("closed_between_workers", "tcp")
