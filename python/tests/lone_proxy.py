"""Stands in for a proxy whose server is down: it answers every HTTP/2 request with the same headers.

Usage: lone_proxy.py PORT HEADER=VALUE...

HAProxy can be set to do this, but it then resets the stream, and gRPC reports whichever of the two it reads first.
"""

import contextlib
import socketserver
import sys

PREFACE_BYTES = 24
FRAME_HEAD_BYTES = 9
HEADERS, SETTINGS = 1, 4
END_STREAM, END_HEADERS, ACKNOWLEDGED = 1, 4, 1


def frame(kind, flags=0, stream=bytes(4), payload=b""):
    return len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream + payload


def literal_header(header):
    name, value = header.encode().split(b"=")
    return bytes([0, len(name)]) + name + bytes([len(value)]) + value


class Connection(socketserver.StreamRequestHandler):
    def handle(self):
        answer = b"".join(map(literal_header, sys.argv[2:]))
        with contextlib.suppress(ConnectionError):
            self.rfile.read(PREFACE_BYTES)
            self.wfile.write(frame(SETTINGS))
            while head := self.rfile.read(FRAME_HEAD_BYTES):
                self.rfile.read(int.from_bytes(head[:3], "big"))
                kind, flags = head[3:5]
                if kind == SETTINGS and not flags & ACKNOWLEDGED:
                    self.wfile.write(frame(SETTINGS, ACKNOWLEDGED))
                elif kind == HEADERS:
                    self.wfile.write(frame(HEADERS, END_STREAM | END_HEADERS, head[5:], answer))


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.allow_reuse_address = True
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Connection).serve_forever()
