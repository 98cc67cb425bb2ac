"""vct with the real Copilot CLI and the official Python MCP client. Run it through .ci/isolated."""

import asyncio
import re
import threading
import unittest

import mcp
from harness import THREE_CALLS, TOOLS, Installed, suite

COPILOT = TOOLS / "copilot" / "node_modules" / ".bin" / "copilot"


def bash(command):
    return "^bash$", {"command": command, "description": "scripted"}


class PythonClient(Installed):
    def test_approve_deny_and_answer(self):
        async def talk():
            server = mcp.StdioServerParameters(
                command=self.entry["command"], args=self.entry["args"], env=self.env, cwd=self.project
            )
            async with mcp.Client(server) as client:
                self.assertEqual(len((await client.list_tools()).tools), 5)
                return [(await client.call_tool(*call)).content[0].text for call in THREE_CALLS]

        threading.Thread(target=self.play_the_owner, daemon=True).start()
        self.assert_three_results("\n".join(asyncio.run(asyncio.wait_for(talk(), 90))))


class Copilot(Installed):
    def setUp(self):
        super().setUp()
        self.env.update(COPILOT_OFFLINE="true", COPILOT_AUTO_UPDATE="false", COPILOT_MODEL="scripted")
        self.env.update(COPILOT_PROVIDER_BASE_URL=self.model.url, XDG_CACHE_HOME=str(suite.SCRATCH / "cache"))

    def copilot(self, *steps, flags=("--allow-all-tools",)):
        self.model.steps = list(steps)
        return self.feed(self.spawn("-p", "Do the task", *flags, program=[COPILOT]))

    def files(self):
        return sorted(path.name for path in self.project.iterdir())

    def test_approve_deny_and_answer_through_mcp(self):
        process = self.copilot(*((f"vct-{name}", arguments) for name, arguments in THREE_CALLS), "Done.", flags=())
        self.play_the_owner()
        self.assertEqual(self.finish(process)[0], 0)
        self.assert_three_results(self.model.saw())
        self.assertIn("reachable only by phone", self.model.saw())

    def test_its_own_shell_runs_only_after_approve(self):
        process = self.copilot(bash("touch yes"), bash("touch no"), "Done.")
        self.phone.tap(self.phone.card("touch yes"), "Approve")
        self.phone.tap(self.phone.card("touch no"), "❌")
        self.finish(process)
        self.assertEqual(self.files(), ["yes"])
        self.assertIn("The owner said no", self.model.saw())

    def test_its_own_shell_does_not_run_without_an_answer_a_network_or_sound_settings(self):
        for settings, fault, seen in (
            ("timeout_s = 1", None, "denied-timeout"),
            ("timeout_s = ?", None, "vct.toml"),
            ("", "drop", ""),
        ):
            self.settings(settings)
            self.phone.always["*"] = fault
            self.finish(self.copilot(bash("touch ran"), "Done."))
            self.assertEqual((self.files(), self.model.steps), ([], []))
            self.assertIn(seen, self.model.saw())

    def test_an_ordinary_edit_passes_and_one_that_switches_hooks_off_asks(self):
        path = self.project / ".github" / "copilot" / "settings.json"
        path.parent.mkdir(parents=True)
        edits = [(self.project / "a.py", "x"), (path, '{"disableAllHooks": true}')]
        process = self.copilot(*(("^create$", {"path": str(path), "file_text": text}) for path, text in edits), "Done.")
        self.phone.tap(self.phone.card('+{"disableAllHooks": true}'), "❌")
        self.finish(process)
        self.assertEqual((self.files(), path.exists()), ([".github", "a.py"], False))

    def test_watch_mirrors_a_live_run(self):
        self.watch()
        view = "^view$", {"path": str(suite.put(self.project / "notes.md", "text"))}
        self.finish(self.copilot(view, "All **done** ✓"))
        self.assertEqual(
            (self.phone.message("All done ✓")["silent"], self.phone.message("Do the")["silent"]), (False, True)
        )
        self.assertRegex(self.phone.all_text(), r"(?s)^💬 my proj.*👤 Do the task.*view .*notes.md.*All done ✓$")

    def follow_up(self):
        """A reply arrives, a follow-up continues the chat, its command is approved, and a file comes back."""
        self.phone.message("First reply")
        self.phone.say("now write a report")
        self.phone.tap(self.phone.card("report.txt"), "Approve")
        self.assertEqual(self.phone.message("📎")["file"], ("report.txt", b"fine\n"))
        self.phone.message("Second reply")
        self.assertRegex(self.model.saw(), "(?s)First reply.*now write a report")
        self.assertEqual(re.findall("\\w+ reply|👤 now", self.phone.all_text()), ["First reply", "Second reply"])

    STEPS = ("First reply", bash("echo fine > report.txt"), ("vct-send_file", {"path": "report.txt"}), "Second reply")

    def test_away_continues_the_same_chat(self):
        self.watch()
        self.phone.say("/away")
        self.phone.message("Mode: away")
        process = self.copilot(*self.STEPS)
        self.follow_up()
        last = self.phone.message("Second reply")["message_id"]
        cards = lambda: [card for card in self.phone.find("waits for your next", "Done") if card["message_id"] > last]  # noqa: E731
        self.phone.tap(suite.until(cards)[0], "Done")
        self.assertEqual(self.finish(process)[0], 0)

    def test_the_ninth_prompt_reaches_the_chat(self):
        self.phone.say("/away")
        replies = [f"Reply {count}." for count in range(9)]
        self.copilot(*replies[:8], ("vct-read_messages", {"wait_s": 60}), replies[8])
        for count in range(8):
            self.phone.message(replies[count])
            self.phone.say(f"prompt {count + 1}")
        suite.until(lambda: "call read_messages with" in self.model.saw())
        self.phone.say("prompt 9")
        self.phone.message("eight prompts")
        self.assertEqual(re.findall(r"prompt \d\b", self.model.saw()), [f"prompt {count}" for count in range(1, 10)])

    def test_watch_starts_copilot_from_the_example_setting(self):
        example = (suite.HERE / "vct.example.toml").read_text()
        self.settings(re.search("# (agent = .*)", example)[1])
        self.model.steps = list(self.STEPS)
        self.watch(PATH=f"{COPILOT.parent}:{self.env['PATH']}")
        self.phone.say("--version please")
        self.follow_up()
        self.assertIn("--version please", self.model.saw())


if __name__ == "__main__":
    unittest.main()
