"""Drives Debian's Firefox by its own protocol, Marionette. Playwright needs a build of its own."""

import json
import socket
import subprocess
from contextlib import contextmanager

from tests.server.conftest import Client

PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "browser.download.folderList": 2,
}


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.send("NewSession")
        self.send("SetTimeouts", implicit=60_000)

    def send(self, command, **parameters):
        data = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(data), data))
        self._stream.flush()
        _, _, error, answer = self._receive()
        assert not error, error
        return answer

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)) not in (b":", b""):
            length += byte
        return json.loads(self._stream.read(int(length)))

    def find(self, xpath):
        """Wait for an element, and return its id."""
        [id] = self.send("FindElement", using="xpath", value=xpath)["value"].values()
        return id

    def click(self, xpath):
        self.send("ElementClick", id=self.find(xpath))

    def type(self, xpath, text):
        self.send("ElementSendKeys", id=self.find(xpath), text=text)


@contextmanager
def launch(program, profile, downloads):
    profile.mkdir()
    preferences = PREFERENCES | {"browser.download.dir": str(downloads)}
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});\n' for k, v in preferences.items()))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = profile / "MarionetteActivePort"
            Client.eventually(lambda: port.exists() and port.read_text(), seconds=120)
            with (
                socket.create_connection(("127.0.0.1", int(port.read_text())), 120) as link,
                link.makefile("rwb") as stream,
            ):
                yield Firefox(stream)
        finally:
            process.terminate()
