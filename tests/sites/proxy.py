"""An HTTP proxy on loopback. It can inspect TLS with its own authority, and disturb messages."""

import contextlib
import datetime
import http.client
import http.server
import ipaddress
import json
import select
import socket
import ssl
import threading

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from covey.sites import messages

PEM = serialization.Encoding.PEM


def authority(folder):
    """Writes an authority's certificate, and a server's with its key. Returns both paths."""
    (ca, own), now = (
        (ec.generate_private_key(ec.SECP256R1()) for _ in "12"),
        datetime.datetime.now(),
    )
    issuer, subject = map(x509.Name.from_rfc4514_string, ("CN=Test authority", "CN=server"))
    days = now - datetime.timedelta(2), now + datetime.timedelta(2)

    def certificate(name, key, extension):
        builder = x509.CertificateBuilder(issuer, name, key.public_key(), 1 + (key is ca), *days)
        return builder.add_extension(extension, False).sign(ca, hashes.SHA256()).public_bytes(PEM)

    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    key = own.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "authority.pem").write_bytes(certificate(issuer, ca, x509.BasicConstraints(True, 0)))
    (folder / "server.pem").write_bytes(certificate(subject, own, host) + key)
    return folder / "authority.pem", folder / "server.pem"


def header_of(message):
    return json.loads(message[messages.PREFIX : messages.header_size(message)])


def post(study, message):
    """Sends bytes to the coordinator, and returns the status and the reply."""
    trust = ssl.create_default_context(cadata=study.certificate)
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    line = http.client.HTTPSConnection(study.url.removeprefix("https://"), context=trust)
    with contextlib.closing(line):
        line.request("POST", "/", message)
        reply = line.getresponse()
        return reply.status, reply.read()


class Proxy(http.server.ThreadingHTTPServer):
    """With a `server` certificate it inspects: `sent` then has all that sites sent, and
    `meddle(header, forward)` gives the reply to a message, or None to drop the connection."""

    def __init__(self, study, server=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.study, self.sent, self.tunnels, self.tls, self.meddle = study, [], 0, None, None
        if server:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(server)
        self.environment = {"https_proxy": f"http://127.0.0.1:{self.server_port}", "no_proxy": ""}
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Parties are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_CONNECT(self):
        assert self.server.study.url == f"https://{self.path}"
        self.server.tunnels += 1
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            self.setup()
            self.close_connection = False
            return
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as onward:
            other = {self.request: onward, onward: self.request}
            while data := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)

    def do_POST(self):
        message = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.sent.append(message + bytes(self.headers))

        def forward():
            return post(self.server.study, message)[1]

        meddle = self.server.meddle
        reply = meddle(header_of(message), forward) if meddle else forward()
        self.close_connection = reply is None
        if reply is not None:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(reply) + reply)

    def log_message(self, *_):
        pass
