"""A real web server, aiohttp's, for a folder on loopback: `python web.py FOLDER PORT`.

/plain has ranges and no index pages, and /indexed has both.
"""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(folder, port, prefix=()):
    with subprocess.Popen([*prefix, sys.executable, __file__, folder, str(port)], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


if __name__ == "__main__":
    sys.path.pop(0)  # Its neighbours would shadow other modules.
    from aiohttp import web

    app = web.Application()
    app.add_routes([web.static("/plain", sys.argv[1]), web.static("/indexed", sys.argv[1], show_index=True)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), print=lambda _: print("ready", flush=True))
