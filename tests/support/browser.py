import shutil
from contextlib import contextmanager

from support import need, need_module


@contextmanager
def chromium_page(**options):
    """A page in a browser that can resolve no name, and so reaches nothing but loopback."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    need(executable, "Chromium on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with need_module("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        yield browser.new_page(viewport={"width": 1400, "height": 1000}, **options)
        browser.close()
