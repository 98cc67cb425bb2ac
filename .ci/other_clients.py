"""vct with other MCP clients, other shells, other ways to start it, and a hostile machine. Run through .ci/isolated."""

import contextlib
import json
import re
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import unittest

from harness import SCRIPT, THREE_CALLS, TOOLS, Installed, suite, tls_telegram

MODULES = TOOLS / "others" / "node_modules"
PROGRAMS = TOOLS / "others" / "conda" / "bin"
TYPESCRIPT_CLIENT = """
const [client, transport, entry, calls] = JSON.parse(process.argv[1]);
const {Client} = require(client), {StdioClientTransport} = require(transport);
(async () => {
    const session = new Client({name: "check", version: "1"});
    await session.connect(new StdioClientTransport({...entry, env: process.env}));
    for (const [name, args] of calls) {
        const call = {name, arguments: args}, options = {timeout: args.reason == "abandoned" ? 2000 : 90000};
        const result = session.callTool(call, ...client.includes("sdk") ? [undefined, options] : [options]);
        console.log(await result.then(each => each.content[0].text, () => "gave up"));
    }
    process.stdin.on("end", () => session.close()).resume();
})();
"""
ABANDONED = ("run_command", {"command": "touch late.md", "reason": "abandoned"})


def documented(language, marker):
    """A configuration as docs/SETUP.md gives it."""
    blocks = re.findall(rf"(?s)```{language}\n(.*?)```", (suite.HERE / "docs" / "SETUP.md").read_text())
    return next(block for block in blocks if marker in block)


class Clients(Installed):
    def filled(self, config):
        return config.replace("/usr/bin/python3", self.entry["command"]).replace("/home/me/.vct", str(self.vct_home))

    def assert_a_late_tap_runs_nothing(self, gave_up):
        card = self.phone.card("late.md")
        suite.until(gave_up)
        self.phone.tap(card, "Approve")
        self.assert_never(lambda: (self.project / "late.md").exists(), 2)

    def typescript(self, client, transport):
        arguments = json.dumps([client, transport, self.entry, [*THREE_CALLS, ABANDONED]])
        process = self.spawn("-e", TYPESCRIPT_CLIENT, arguments, program=["node"], NODE_PATH=str(MODULES))
        self.play_the_owner()
        self.assert_a_late_tap_runs_nothing(lambda: self.phone.find("Cancelled"))
        self.assert_three_results(self.finish(process)[1])

    def test_typescript_1(self):
        self.typescript("@modelcontextprotocol/sdk/client/index.js", "@modelcontextprotocol/sdk/client/stdio.js")

    def test_typescript_2(self):
        self.typescript("@modelcontextprotocol/client", "@modelcontextprotocol/client/stdio")

    def agent(self, name, *arguments, steps=THREE_CALLS, **env):
        self.model.steps = [*steps, "Done."]
        return self.feed(self.spawn(*arguments, program=[MODULES / ".bin" / name], PWD=str(self.project), **env))

    def play_slowly(self, process, seconds):
        """The owner takes longer than the client would wait without the documented setting."""
        self.phone.card("approved.txt")
        time.sleep(seconds)
        self.play_the_owner()
        self.assertEqual(self.finish(process)[0], 0)
        self.assert_three_results(self.model.saw())

    def opencode(self, steps, **server):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": self.model.url}, "models": {"m": {}}}
        config = json.loads(self.filled(documented("json", '"type": "local"')))
        config.update(model="local/m", autoupdate=False, share="disabled", provider={"local": provider})
        config["mcp"]["vct"].update(server)
        suite.put(self.project / "opencode.json", config)
        offline = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"}
        return self.agent("opencode", "run", "Do the task", steps=steps, **offline)

    def test_opencode(self):
        self.play_slowly(self.opencode(THREE_CALLS), 70)

    def test_opencode_withdraws_a_call_that_it_gives_up_on(self):
        process = self.opencode([ABANDONED, ("^bash$", {"command": "sleep 15", "description": "stay"})], timeout=5000)
        self.assert_a_late_tap_runs_nothing(lambda: self.phone.find("Cancelled"))
        self.assertIsNone(process.poll())
        self.finish(process)

    def test_codex(self):
        config = (
            'model = "m"\nmodel_provider = "local"\n[model_providers.local]\nname = "local"\nwire_api = "responses"\n'
        )
        config += f'base_url = "{self.model.url}"\n' + self.filled(documented("toml", "mcp_servers"))
        suite.put(self.home / ".codex" / "config.toml", config)
        self.play_slowly(self.agent("codex", "exec", "--skip-git-repo-check", "Do the task"), 310)


class Shells(Installed):
    def setUp(self):
        super().setUp()
        self.env["PATH"] += f":{PROGRAMS}"

    def assert_results(self, shell, cases):
        self.settings(f'shell = "{shell}"')
        client = self.serve()
        for command, code, output in cases:
            head, _, printed = self.approved(client, command).partition("\nOutput:\n")
            self.assertIn(f"exit code {code} ", head, command)
            self.assertRegex(printed, output, command)

    def test_pwsh(self):
        arguments = "& " + self.python("print(sys.argv[1:])")
        cases = [
            ("""Write-Output 'it''s "é✓" $HOME' "a`tb" # comment""", 0, """^it's "é✓" \\$HOME\na\tb\n$"""),
            (f"""{arguments} 'a "b" c' 'd\\' '&'""", 0, re.escape(repr(['a "b" c', "d\\", "&"]))),
            ("$text = @'\none\ntwo\n'@\n$text", 0, "^one\ntwo\n$"),
            ("[pscustomobject]@{Name = 'table'}", 0, "(?s)Name.*table"),
            ("exit 7", 7, "^$"),
            ("sh -c 'exit 3'", 3, "^$"),
            ("sh -c 'exit 3'; 'on'", 0, "^on\n$"),
            ("Get-Item missing", 1, "Cannot find path"),
            ("no-such-program", 1, "not recognized"),
            ("throw 'thrown'", 1, "thrown"),
            ("Read-Host name", 1, "NonInteractive"),
            ("Write-Output (", 1, "."),
        ]
        self.assert_results("pwsh", cases)

    def test_zsh(self):
        self.assert_results("zsh", [("print -r -- 'a \"é\"' $ZSH_NAME; exit 4", 4, '^a "é" zsh\n$')])

    def test_the_registered_hook_line_in_pwsh(self):
        self.env.update(TELEGRAM_BOT_TOKEN=suite.TOKEN, TELEGRAM_USER_ID=str(suite.OWNER))
        process = self.spawn("setup", program=SCRIPT, VCT_HOME=str(self.home / "it’s 'a' $home"))
        self.phone.tap(self.phone.card(), "Approve")
        self.finish(process)
        hooks = json.loads((self.home / ".copilot" / "hooks" / "vct.json").read_text())["hooks"]
        line, pwsh = hooks["PreToolUse"][0]["powershell"], [PROGRAMS / "pwsh", "-NoProfile", "-Command"]
        payload = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "echo é✓"}}
        process = self.feed(self.spawn(line, program=pwsh), json.dumps(payload, ensure_ascii=False).encode())
        self.phone.tap(self.phone.card("echo é✓"), "Approve")
        self.assertEqual(self.hook_answer(process)[0], "allow")
        self.assertEqual(self.vct(line.replace("& '", "& '/missing"), program=pwsh)[0], 2)


class WaysToStart(Installed):
    def assert_works(self, *program, **env):
        self.assertIn("exit code 0", self.approved(self.serve(program=program, **env), "echo a"))

    def test_copied_alone(self):
        self.assert_works(sys.executable, "-S", shutil.copy(suite.HERE / "vct.py", self.home / "any name.py"))

    def test_from_a_clone(self):
        clone = ["git", "-c", "safe.directory=*", "clone", "-q", suite.HERE, self.home / "clone"]
        subprocess.run(clone, env=self.env, check=True)
        self.assert_works(sys.executable, self.home / "clone" / "vct.py")

    def test_uv_run(self):
        self.assert_works(PROGRAMS / "uv", "run", "--offline", suite.HERE / "vct.py", UV_PYTHON=sys.executable)


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that knows CONNECT, and leads every host to the fake."""

    def handle(self):
        self.server.requests.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        with socket.create_connection(("127.0.0.1", self.server.target)) as far, contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                source = select.select([self.connection, far], [], [])[0][0]
                data = source.recv(65536)
                if not data:
                    return
                (far if source is self.connection else self.connection).sendall(data)


class HostileMachine(Installed):
    def mount(self, options):
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.vct_home], check=True)

    def test_tls_through_a_proxy_with_a_login(self):
        self.phone.close()
        self.phone, certificate = tls_telegram(self.folder)
        proxy = self.enterContext(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel))
        proxy.daemon_threads, proxy.requests, proxy.target = True, [], self.phone.server.server_port
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        self.env.update(
            VCT_API_URL="https://127.0.0.1:9", https_proxy=f"http://me:pw@127.0.0.1:{proxy.server_address[1]}"
        )
        self.assertIn("does not trust the certificate", self.vct("--test")[2])
        self.assertIn("exit code 0", self.approved(self.serve(SSL_CERT_FILE=str(certificate)), "echo a"))
        self.assertRegex(proxy.requests[-1], "(?s)^CONNECT 127.0.0.1:9 .*Basic bWU6cHc=")

    def assert_nothing_runs_until(self, repair, cause):
        client = self.serve()
        for command in ("touch allowed", "touch asked"):
            self.assertRegex(client.text(client.run(command)), f"^denied-error.*{cause}")
        self.assertEqual(self.tool("Bash", {"command": "touch allowed"})[0], "deny")
        self.assertRegex(self.vct("--test")[2], cause)
        self.assertEqual(list(self.project.iterdir()), [])
        repair()
        self.assertIn("exit code 0", self.approved(client, "touch asked"))

    def small_home(self):
        credentials = (self.vct_home / ".env").read_bytes()
        self.mount("size=2m")
        self.addCleanup(subprocess.run, ["umount", "-l", self.vct_home])
        suite.put(self.vct_home / ".env", credentials)
        self.settings('allow = ["touch allowed"]')

    def test_a_full_disk(self):
        self.small_home()
        with self.assertRaises(OSError):
            suite.put(self.vct_home / "ballast", bytes(3_000_000))
        self.assert_nothing_runs_until((self.vct_home / "ballast").unlink, "disk space")

    def test_a_read_only_home(self):
        self.small_home()
        self.mount("remount,ro")
        self.assert_nothing_runs_until(lambda: self.mount("remount,rw"), "Read-only.*permissions")


load_tests = suite.load_tests

if __name__ == "__main__":
    unittest.main()
