"""A site's HTTPS clients: whom they trust, and which proxy they go through."""

import contextlib
import ipaddress
import os
import ssl
import urllib.request

import httpx
import truststore

from covey.core.errors import InputError
from covey.sites import messages
from covey.sites.studies.study import Study, address

# OpenSSL's numbers for what can be wrong with a certificate's dates.
_NOT_YET_VALID, _EXPIRED = 9, 10


def pinned(study: Study) -> httpx.Client:
    """It trusts only the study's certificate. The system's own check, on Windows and macOS, would
    not accept one that is no authority's."""
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(cadata=study.certificate)
    return _client(study.url, trust)


def by_authority(study: Study) -> httpx.Client:
    """For a coordinator with an authority's certificate, and for a proxy that inspects TLS."""
    return _client(study.url, _authorities())


def certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error


def why_untrusted(errors: list[ssl.SSLCertVerificationError], url: str) -> str:
    codes = [getattr(error, "verify_code", None) for error in errors]
    if _EXPIRED in codes:
        return (
            f"The certificate at {url} has expired, unless this machine's clock is wrong. The "
            "coordinator must renew it."
        )
    if _NOT_YET_VALID in codes:
        return f"The certificate at {url} is not valid yet. Check this machine's clock."
    return (
        f"The certificate at {url} is neither the study's nor from a trusted authority "
        f"({errors[-1]}). If a proxy inspects TLS, name its authority's file in SSL_CERT_FILE."
    )


def proxy_for(url: str) -> str | None:
    """The proxy that the environment, or else the system, sets for this address."""
    proxies, (host, port) = urllib.request.getproxies(), address(url)
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or _is_in_ranges(host, proxies.get("no", "")):
        return None
    if urllib.request.proxy_bypass(f"{host}:{port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_in_ranges(host: str, exceptions: str) -> bool:
    """Of NO_PROXY, Python reads the names, but not such entries as 10.0.0.0/8."""
    for entry in exceptions.split(","):
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(" []"), strict=False)
            if ipaddress.ip_address(host) in network:
                return True
    return False


def _authorities() -> ssl.SSLContext:
    trust = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for name in filter(os.environ.get, ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")):
        try:
            trust.load_verify_locations(os.environ[name])
        except OSError as error:
            raise InputError(
                f"{name} names {os.environ[name]}, which is no file of certificates in PEM "
                f"({error.strerror}). Correct it, or unset it."
            ) from None
    return trust


def _client(url: str, trust: ssl.SSLContext) -> httpx.Client:
    timeout, given = httpx.Timeout(messages.POLL + 40, connect=10), proxy_for(url)
    proxy_trust = _authorities() if given and given.startswith("https:") else None
    try:
        proxy = httpx.Proxy(given, ssl_context=proxy_trust) if given else None
        return httpx.Client(verify=trust, timeout=timeout, proxy=proxy, trust_env=False)
    except ImportError:
        raise InputError(
            f"The proxy for {url} speaks SOCKS. Install httpx[socks], or set HTTPS_PROXY."
        ) from None
    except (ValueError, httpx.InvalidURL):  # their messages may show its password
        raise InputError(
            f"The proxy for {url}, in HTTPS_PROXY or ALL_PROXY, is not like http://HOST:PORT."
        ) from None
