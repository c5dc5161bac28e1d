"""Hosts in network namespaces of the test's own, joined by one router. Needs root, and iproute2."""

import os
import secrets
import shutil
import subprocess

import pytest


class Network:
    def __init__(self):
        self._prefix = f"packcall-{secrets.token_hex(4)}-"
        self._hosts = []
        self._processes = []

    def __enter__(self):
        try:
            if os.geteuid() != 0 or not shutil.which("tc"):
                raise OSError("it needs root and iproute2")
            self._add_namespace("router")
        except (OSError, subprocess.CalledProcessError) as error:
            (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"no network namespaces: {error}")
        self._run("router", "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.wait()
        for host in self._hosts:
            subprocess.run(["ip", "netns", "delete", self._prefix + host], check=True)

    def add_host(self, host, rate=None):
        """Return its address. `rate`, such as "100mbit", limits its cable in each direction."""
        subnet = f"10.77.{len(self._hosts)}"
        self._add_namespace(host)
        peer = ["peer", "name", "cable", "netns", self._prefix + host]
        self._run("router", "ip", "link", "add", "name", f"to-{host}", "type", "veth", *peer)
        for end, device, number in (("router", f"to-{host}", 1), (host, "cable", 2)):
            self._run(end, "ip", "address", "add", f"{subnet}.{number}/24", "dev", device)
            self._run(end, "ip", "link", "set", "dev", device, "up")
            if rate:
                shape = ["tbf", "rate", rate, "burst", "32k", "latency", "50ms"]
                self._run(end, "tc", "qdisc", "add", "dev", device, "root", *shape)
        self._run(host, "ip", "route", "add", "default", "via", f"{subnet}.1")
        return f"{subnet}.2"

    def plug(self, host, is_in):
        self._run("router", "ip", "link", "set", "dev", f"to-{host}", "up" if is_in else "down")

    def start(self, host, *command, **options):
        # A proxy of the machine's cannot be reached from in here.
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self._processes.append(subprocess.Popen(self._in(host, command), env=env, **options))
        return self._processes[-1]

    def _add_namespace(self, host):
        subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
        self._hosts.append(host)
        self._run(host, "ip", "link", "set", "dev", "lo", "up")

    def _run(self, host, *command):
        subprocess.run(self._in(host, command), check=True)

    def _in(self, host, command):
        return ["ip", "netns", "exec", self._prefix + host, *map(str, command)]
