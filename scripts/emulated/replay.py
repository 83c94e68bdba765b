"""The `vllm` that safeserve meets in the benchmark. It plays a recorded launch back, after recording it if it is new.

Its first argument is a file that holds the series so far, and the variables that safeserve itself was given.
"""

import os
import pickle
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LOAD_PATH = "/replay-the-load"
# Remedies set variables with these names.
SETTING_PREFIXES = ("VLLM_", "PYTORCH_", "MAX_JOBS")


def serve(recording, port):
    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, text=""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            replies = {"/health": "", **recording.replies}
            self.reply(200 if self.path in replies else 404, replies.get(self.path, ""))

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != LOAD_PATH:  # safeserve's test request
                self.reply(200, "{}")
                return
            print(recording.load_log, end="", flush=True)
            self.reply(200 if recording.held else 400 if recording.exit_code is None else 500)
            if recording.exit_code is not None:
                os._exit(recording.exit_code)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


def main(state, command, *words):
    series, given = pickle.loads(state.read_bytes())
    if command == "--version":
        return print(series.situation.release)
    changed = {name: value for name, value in os.environ.items() if given.get(name) != value}
    recording = series.launch(words[1:], {name: changed[name] for name in changed if name.startswith(SETTING_PREFIXES)})
    state.write_bytes(pickle.dumps((series, given)))
    print(recording.start_log, end="", flush=True)
    if not recording.replies:
        return recording.exit_code
    return serve(recording, int(words[words.index("--port") + 1]))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
