#!/usr/bin/python3
"""Stands in for llama-server where a test must hold a reply open, or make it fail.

/dies answers with the dies of its lease. /stream sends those at once, and ends when the file `go`
appears. It fails at start-up if the file `broken` exists, and prints that file's text.
"""

import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FLAGS = "-m -dev -ngl -ts -c --ctx-size -ub -np -fa --fit --cache-ram"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(503 if Path("loading").exists() else 200)
        self.end_headers()
        self.wfile.write(f"{os.environ['BARSWAP_DIES']} {os.getpid()}\n".encode())
        while self.path == "/stream" and not Path("go").exists():
            time.sleep(0.01)

    def log_message(self, *_: object) -> None:
        pass


def note_signal(number: int, _frame: object) -> None:
    with Path("signals").open("a") as signals:
        print(number, file=signals)
    # Long enough for a second one to arrive.
    time.sleep(0.3)
    sys.exit(0)


def main() -> None:
    if "--help" in sys.argv:
        print("\n".join([*FLAGS.split(), "-sm {layer,tensor}"]))
        return
    if Path("broken").exists():
        sys.exit(Path("broken").read_text())
    signal.signal(signal.SIGINT, note_signal)
    signal.signal(signal.SIGTERM, note_signal)
    print("the stand-in is listening", flush=True)
    port = int(sys.argv[sys.argv.index("--port") + 1])
    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    main()
