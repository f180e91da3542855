#!/usr/bin/python3
"""Stands in for llama-server and its RPC server where a test must hold a reply or make it fail.

/dies answers with the dies of its lease and its process. /stream sends those at once, and ends when
the file `go` appears. /request answers with what it was sent, and /socket echoes like a WebSocket.
It fails at start-up if the file `broken` exists, and prints that file's text. While the file `busy`
exists it works on a request, and while `stuck` does it has one and gets nowhere.
"""

import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import BaseServer, ThreadingTCPServer, ThreadingUnixStreamServer
from threading import Thread

FLAGS = "-m -dev -ngl -ts -c --ctx-size -ub -np -fa -ctk -ctv --fit --cache-ram --port"
ENTRIES = ["-sm {layer,tensor}", "--host, which may end with .sock", "--device, with commas"]
STOPS = {signal.SIGINT, signal.SIGTERM}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path == "/socket":
            self.wfile.write(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
            self.wfile.write(self.rfile.readline())
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(503 if Path("loading").exists() else 200)
        self.send_header("Access-Control-Allow-Origin", "*")
        self.end_headers()
        if self.path == "/request":
            self.wfile.write(str(self.headers).encode() + body)
        elif self.path == "/metrics":
            working = Path("busy").exists() or Path("stuck").exists()
            batches = time.monotonic_ns() if Path("busy").exists() else 0
            self.wfile.write(f"llamacpp:n_decode_total {batches}\n".encode())
            self.wfile.write(f"llamacpp:requests_processing {working:d}\n".encode())
        else:
            self.wfile.write(f"{os.environ['BARSWAP_DIES']} {os.getpid()}\n".encode())
        while self.path == "/stream" and not Path("go").exists():
            time.sleep(0.05)

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        pass


def note_signals() -> None:
    caught: signal.struct_siginfo | None = signal.sigwaitinfo(STOPS)
    while caught:
        with Path("signals").open("a") as signals:
            print(caught.si_signo, file=signals)
        # Long enough for a second one to arrive.
        time.sleep(0.3)
        caught = signal.sigtimedwait(STOPS, 0)
    os._exit(0)


def option(*flags: str) -> str:
    return next(sys.argv[sys.argv.index(flag) + 1] for flag in flags if flag in sys.argv)


def main() -> None:
    if "--help" in sys.argv:
        print("\n".join([*FLAGS.split(), *ENTRIES]))
        return
    if Path("broken").exists():
        sys.exit(Path("broken").read_text())
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    print("the stand-in is listening", flush=True)
    host = option("--host", "-H")
    server: BaseServer
    if host.endswith(".sock"):
        server = ThreadingUnixStreamServer(host, Handler)
    else:
        server = ThreadingTCPServer((host, int(option("--port", "-p"))), Handler)
    # As in llama-server, the main thread is not the one that answers.
    Thread(target=server.serve_forever).start()
    note_signals()


if __name__ == "__main__":
    main()
