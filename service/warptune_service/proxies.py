"""How a client or a worker reaches a server: through which proxy, and whether it may go without TLS."""

import ipaddress
import os
import ssl
import urllib.request
from contextlib import suppress
from typing import TypeVar

import httpx

from warptune_schemas.problem import InvalidRequestError
from warptune_service.settings import Settings, is_loopback

Transport = TypeVar("Transport", httpx.HTTPTransport, httpx.AsyncHTTPTransport)


def exposes_token(url: httpx.URL) -> bool:
    return url.scheme == "http" and not is_loopback(url.host)


def check_token_is_safe(url: httpx.URL) -> None:
    """Refuse a URL that would carry a token over the network unencrypted, unless the user has opted in."""
    if exposes_token(url) and not Settings.from_env().allow_http:
        raise InvalidRequestError(
            "server",
            f"the token would travel unencrypted to {url.host}; use an https:// URL or, "
            "on a network that you trust, set WARPTUNE_ALLOW_HTTP=1",
        )


def proxy_for(url: httpx.URL) -> str | None:
    """httpx's own choice would send loopback to a proxy, and fails on an IPv6 network in NO_PROXY."""
    proxies = urllib.request.getproxies()
    if is_loopback(url.host) or any(map(urllib.request.proxy_bypass, (url.host, url.netloc.decode()))):
        return None
    for network in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(network.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


def transport_for(
    url: httpx.URL, kind: type[Transport], verify: ssl.SSLContext | bool = True, *, direct: bool = False
) -> Transport:
    try:
        # Plain HTTP is spared the loading of certificates.
        return kind(
            proxy=None if direct else proxy_for(url), verify=verify if url.scheme == "https" else False
        )
    except (ValueError, httpx.InvalidURL):
        # The URL may hold a password, so it is not quoted.
        names = f"{url.scheme.upper()}_PROXY or ALL_PROXY"
        raise InvalidRequestError(names, "must be an http, https, socks5 or socks5h URL") from None
    except OSError as error:
        cause = f"cannot load {os.environ.get('SSL_CERT_FILE', 'the certificates')}: {error.strerror}"
        raise InvalidRequestError("SSL_CERT_FILE", cause) from None
