"""What a user must find behind the links that `bench ui` prints."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from support import need_module
from support.browser import chromium_page


def check_links(printed, results, swept, **browser_options):
    """`results` are those of the campaign, in which the setting `swept` varies, for some or all loaders."""
    expect = need_module("playwright.sync_api").expect
    expect.set_options(timeout=90_000)
    links = dict(re.findall(r"^(.+?): +(http\S+)$", printed, re.MULTILINE))
    fastest_first = sorted(results, key=lambda result: -result["metrics"]["samples_per_sec"])
    with chromium_page(**browser_options) as page:
        page.set_viewport_size({"width": 1900, "height": 1200})
        page.goto(links["Runs"])
        for index, result in enumerate(fastest_first):
            row = page.locator(f'.ag-center-cols-container [row-index="{index}"]')
            expect(row).to_contain_text(str(int(result["metrics"]["samples_per_sec"])))
            if swept in result["varied"]:
                expect(row.get_by_text(str(result["varied"][swept]), exact=True)).to_be_visible()
        expect(page.get_by_text(f"{len(results)} matching runs")).to_be_visible()

        # What is said beside the link: a reload drops the rates, unless the view is first made one's own.
        assert 'first click "Override saved view"' in printed
        table, rate = page.locator(".ag-center-cols-container"), int(fastest_first[0]["metrics"]["samples_per_sec"])
        page.reload()
        expect(page.get_by_text(f"{len(results)} matching runs")).to_be_visible()
        expect(table).not_to_contain_text(str(rate))
        page.goto("about:blank")
        page.goto(links["Runs"])
        page.get_by_role("button", name="Override saved view").click()
        expect(page.get_by_role("button", name="Override saved view")).to_be_hidden()
        page.reload()
        expect(table).to_contain_text(str(rate))

        page.goto("about:blank")
        page.goto(links["Comparison"])
        axes = page.locator(".parcoords").first
        expect(axes).to_contain_text(swept[:12])
        assert not re.search("_target_|null|unknown", axes.text_content())

        page.goto("about:blank")  # MLflow reads a link's view only as it loads.
        page.goto(links["All runs"])
        for result in results:
            rate = str(int(result["metrics"]["samples_per_sec"]))
            expect(page.locator(".ag-center-cols-container")).to_contain_text(rate)

        page.goto(links["Report"])
        report = page.frame_locator("iframe")
        expect(report.locator(".answer h2").first).to_contain_text("fastest")
        report.get_by_role("button", name="samples/s").click()
        expect(report.locator("#cases [aria-sort]")).to_have_text("samples/s")
        report.get_by_role("button", name="PNG").first.click()
        expect(report.locator(".to-save img")).to_have_js_property("naturalWidth", 2700)

        with page.expect_download() as pending:
            page.evaluate("link => { location.href = link; }", links["As a file"])
        assert "<h1>loaderbench report" in Path(pending.value.path()).read_text()


@contextmanager
def forwarded(port):
    """Another port that leads to this one, as `ssh -L` makes."""

    def pass_on(source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=pass_on, args=(self.request, far), daemon=True).start()
                pass_on(far, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
