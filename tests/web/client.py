"""An HTTP client of the standard library's, which leaves a test free to send what it likes."""

import contextlib
import http.client
import io
import json
import socket
from dataclasses import dataclass

import numpy as np

BOUNDARY = "0cut0here0"


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes
    is_whole: bool

    @property
    def json(self):
        return strict_json(self.body)

    @property
    def lines(self):
        return [strict_json(line) for line in self.body.splitlines()]

    @property
    def result(self):
        assert (self.status, self.is_whole) == (200, True), self.body
        return self.json

    def refusal(self, status, error):
        """The message, given that the function did not run."""
        assert (self.status, self.json["error"], self.json["ran"]) == (status, error, False), self.body
        return self.json["message"]


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Web:
    def __init__(self, server):
        self.server = server
        self.address = server.http_address
        self.url = f"http://{self.address}"
        self.tls = None

    def connect(self):
        if self.tls is not None:
            return http.client.HTTPSConnection(self.address, timeout=60, context=self.tls)
        return http.client.HTTPConnection(self.address, timeout=60)

    def socket(self):
        host, port = self.address.rsplit(":", 1)
        return socket.create_connection((host, int(port)), timeout=60)

    def send(self, method, path, body=None, token=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if token is not None:
            headers["authorization"] = f"Bearer {token}"
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, headers)
            return read(connection.getresponse())

    def get(self, path, **headers):
        return self.send("GET", path, **headers)

    def call(self, name, arguments=(), verb="call", **headers):
        body = arguments if isinstance(arguments, bytes) else json.dumps(arguments).encode()
        return self.send("POST", f"/{verb}/{name}", body, **{"content_type": "application/json", **headers})

    def form(self, name, *parts, **headers):
        return self.call(name, form_body(parts), content_type=f"multipart/form-data; boundary={BOUNDARY}", **headers)


def read(response):
    try:
        return Answer(response.status, response.headers, response.read(), True)
    except http.client.IncompleteRead as error:
        return Answer(response.status, response.headers, error.partial, False)


def read_from(connected_socket):
    response = http.client.HTTPResponse(connected_socket)
    response.begin()
    return read(response)


def head(path, size, *more):
    lines = [f"POST {path} HTTP/1.1", "host: localhost", f"content-length: {size}", *more, "", ""]
    return "\r\n".join(lines).encode()


def form_body(parts):
    """A part is (name, bytes), or a file's (name, bytes, filename), and then perhaps a media type."""
    body = b""
    for name, data, *rest in parts:
        filename, media_type = (*rest, None, None)[:2]
        header = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="{name}"'
        header += "" if filename is None else f'; filename="{filename}"'
        header += "" if media_type is None else f"\r\nContent-Type: {media_type}"
        body += f"{header}\r\n\r\n".encode() + data + b"\r\n"
    return body + f"--{BOUNDARY}--\r\n".encode()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def image_file(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
