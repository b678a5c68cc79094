"""`inknet serve`."""

from contextlib import suppress

import click

from inknet.cli.console import print_status


@click.command("serve")
@click.option(
    "--port", default=8784, show_default=True, help="The port to listen on; 0 selects a free port."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. 0.0.0.0 accepts connections from your whole network.",
)
@click.option("--browser/--no-browser", default=True, help="Open the page in a browser.")
def serve_page(port: int, host: str, browser: bool) -> None:
    """Open a local web page. Draw digits, read photos, and watch networks train."""
    import threading
    import webbrowser

    from inknet.web.middleware import is_loopback
    from inknet.web.server import WebServer, get_url, open_listener

    with open_listener(host, port) as listener, suppress(KeyboardInterrupt):
        url = get_url(listener)
        print(f"inknet is at {url} (Ctrl-C stops it)", flush=True)
        if not is_loopback(host):
            print_status("Anyone who can reach this machine can use the page: it has no password.")
        if browser:  # With some browsers, webbrowser.open blocks until they exit.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        WebServer(host).run([listener])
