"""vct in real VS Code: code-server with its built-in Copilot Chat, in Chromium. Run it through .ci/isolated.

Screenshots are left in $VCT_TOOLS/screenshots.
"""

import os
import re
import signal
import socket
import subprocess
import time
import unittest
import urllib.parse

from harness import THREE_CALLS, TOOLS, Installed, suite
from playwright.sync_api import sync_playwright

ADDRESS = ("127.0.0.1", 8900)  # in a network namespace of its own


def terminal(command):
    return "^run_in_terminal$", {"command": command, "explanation": "scripted", "goal": "scripted", "mode": "sync"}


def run_command(command):
    return "vct_run_command", {"command": command, "reason": "scripted"}


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(ADDRESS) == 0


class VSCode(Installed):
    def before_setup(self):
        user = self.home / ".local" / "share" / "code-server" / "User"
        model = {"id": "scripted", "name": "Scripted", "url": f"{self.model.url}/chat/completions", "toolCalling": True}
        model.update(vision=False, maxInputTokens=128000, maxOutputTokens=16000)
        vendor = {"name": "Local", "vendor": "customendpoint", "apiType": "chat-completions", "models": [model]}
        suite.put(user / "chatLanguageModels.json", [vendor])
        suite.put(user / "settings.json", {"workbench.startupEditor": "none", "telemetry.telemetryLevel": "off"})

    def setUp(self):
        super().setUp()
        flags = "--auth none --disable-telemetry --disable-update-check --disable-workspace-trust".split()
        line = [TOOLS / "vscode/node_modules/.bin/code-server", *flags, "--bind-addr", "{}:{}".format(*ADDRESS)]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        server = subprocess.Popen(line, cwd=self.home, env=self.env, start_new_session=True, **quiet)
        self.addCleanup(server.wait)
        self.addCleanup(os.killpg, server.pid, signal.SIGKILL)
        suite.until(is_listening, "code-server")
        playwright = self.enterContext(sync_playwright())
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=["--disable-gpu"])
        self.addCleanup(browser.close)
        self.page = browser.new_page(viewport={"width": 1400, "height": 900})
        self.addCleanup(self.screenshot, self._testMethodName)
        self.page.set_default_timeout(90_000)
        self.page.goto("http://{}:{}/?folder=".format(*ADDRESS) + urllib.parse.quote(str(self.project)))
        self.input = self.page.locator(".interactive-input-part")
        self.input.wait_for()
        time.sleep(5)
        self.input.get_by_text("Auto", exact=True).click()  # Copilot Chat is off until this list is opened once
        self.page.locator(".context-view").get_by_text("Manage Models").click()
        self.input.get_by_text("Scripted", exact=True).wait_for()
        self.page.keyboard.press("Escape")
        time.sleep(1)

    def screenshot(self, name):
        self.page.screenshot(path=TOOLS / "screenshots" / f"{name}.png")

    def prompt(self, text, *steps):
        self.model.steps = list(steps)
        if self.page.locator(".notifications-toasts.visible").count():
            self.page.keyboard.press("F1")
            self.page.locator(".quick-input-box input").fill(">Notifications: Clear All Notifications")
            time.sleep(1)
            self.page.keyboard.press("Enter")
        self.page.locator(".interactive-input-editor .monaco-editor").first.click()
        self.page.keyboard.insert_text(text)
        time.sleep(0.3)
        self.page.keyboard.press("Enter")

    def see(self, text):
        self.page.locator(".interactive-session").get_by_text(text).last.wait_for()

    def test_mcp_tools_and_the_editors_form(self):
        self.settings("desk_delay_s = 8")
        self.watch()
        self.prompt("Use the tools", *((f"vct_{name}", arguments) for name, arguments in THREE_CALLS), "Reply one")
        self.assertIn(f"Folder: {self.project}\n", self.phone.card("approved.txt")["text"])
        self.see("Run it?")
        self.screenshot("form")
        self.play_the_owner()
        self.see("Reply one")
        self.assert_three_results(self.model.saw())
        self.assertIn("reachable only by phone", self.model.saw())
        self.screenshot("form-lost")

        self.settings("desk_delay_s = 200")
        self.prompt("Once more", run_command("touch desk.md"), run_command("touch never.md"), "Reply two")
        for name, choice in (("desk.md", "Approve"), ("never.md", "Deny")):
            self.see(f"touch {name}")
            time.sleep(3)
            self.assertFalse((self.project / name).exists())
            self.page.locator(".chat-question-list-item:visible", has_text=choice).last.click()
            submit = self.page.locator(".chat-question-submit-button:visible")
            if submit.count():
                submit.last.click()
        self.see("Reply two")
        self.assertEqual([path.name for path in self.project.glob("*.md")], ["desk.md"])
        self.phone.message("Reply two")
        self.assertEqual((len(self.phone.find("wants to run")), self.phone.find("Waiting for you")), (2, []))

    def test_its_own_tools_go_through_the_hook(self):
        settings = self.project / ".vscode" / "settings.json"
        edits = [
            (self.project / "a.py", "x"),
            (settings, '{"chat.useHooks": false}'),
            (self.project / "package.json", "{}"),
        ]
        edits = [("^create_file$", {"filePath": str(path), "content": text}) for path, text in edits]
        self.prompt("Use your tools", terminal("touch yes"), terminal("touch no"), *edits, "Reply one")
        for text, label in (("touch yes", "Approve"), ("touch no", "❌"), ("useHooks", "❌"), ("+{}", "Approve")):
            self.phone.tap(self.phone.card(text), label)
        self.see("Reply one")
        self.assertEqual(sorted(path.name for path in self.project.iterdir()), ["a.py", "package.json", "yes"])
        self.assertIn("The owner said no", self.model.saw())

    def test_the_mirror_and_a_follow_up_from_the_phone(self):
        self.watch()
        read = "^read_file$", {"filePath": str(suite.put(self.project / "notes.md", "x")), "startLine": 1, "endLine": 1}
        self.prompt("Read the notes", read, "**First** reply")
        self.assertFalse(self.phone.message("First reply")["silent"])
        self.prompt("Go on", terminal("touch one"), "Second reply", terminal("touch two"), "Third reply")
        card = self.phone.card("touch one")
        self.phone.say("/away")
        self.phone.message("Mode: away")
        self.phone.tap(card, "Approve")
        self.phone.message("waits for your next", "Done")
        self.phone.say("now the second file")
        self.phone.tap(self.phone.card("touch two"), "Approve")
        self.phone.message("Third reply")
        self.phone.tap(self.phone.message("waits for your next", "Done"), "Done")
        self.see("Third reply")
        self.assertRegex(self.model.saw(), "(?s)Second reply.*now the second file")
        self.prompt("Last prompt", "Fourth reply")
        self.phone.message("Fourth reply")
        time.sleep(10)  # for the slower of the chat's two files
        mirrored = "\n".join(message["text"].partition("\n")[2] for message in self.phone.find("💬"))
        expected = [
            "👤 Read",
            "notes.md",
            "First reply",
            "👤 Go",
            "touch one",
            "Second reply",
            "touch two",
            "Third reply",
        ]
        found = re.findall(r"👤 \w+|notes\.md|touch \w+|\w+ reply", mirrored)
        self.assertEqual(found, [*expected, "👤 Last", "Fourth reply"], mirrored)


if __name__ == "__main__":
    unittest.main()
