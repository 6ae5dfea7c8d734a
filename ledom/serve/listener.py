"""Opens the listening socket. It imports no heavy library, so that an invalid address fails at once."""

import ipaddress
import os
import socket

from ledom.errors import InputError

API_KEY_VARIABLE = "LEDOM_API_KEY"


def read_api_key() -> str:
    """Return the key that clients must send, or "" if none is set."""
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address. Other names are not resolved."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def open_listener(host: str, port: int, api_key: str) -> socket.socket:
    """Return a listening socket. Raises `InputError` if the port is busy, or for a non-loopback host without a key."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (api_key or is_loopback_host(str(address[0]))):
            raise InputError(f"--host {host} is not a loopback address, so {API_KEY_VARIABLE} must contain an API key")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_base_url(listener: socket.socket) -> str:
    """Return the `base_url` of an OpenAI client."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
