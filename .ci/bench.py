"""Times vct beside two yardsticks, and prints the tables of docs/PERFORMANCE.md. Linux only.

Usage: .ci/isolated $VCT_TOOLS/python/bin/python .ci/bench.py [start commands tools text output watch]
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Callable
from pathlib import Path

from harness import Installed, suite, tls_telegram

vct = suite.vct
ONE_WAY = 0.05
YARDSTICK = "import json, threading, subprocess, urllib.request"
IMPORT_LINE = "import sys; sys.path.append(sys.argv.pop(1)); import vct; vct.main()"
SDK_SERVER = """
from mcp.server import MCPServer
server = MCPServer("minimal")
server.tool(name="run_command")(lambda command: command)
server.run()
"""
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}


def row(what: str, result: str, goal: str = "") -> None:
    print(f"| {what} | {result} | {goal} |", flush=True)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_ms(measure: Callable[[], float], count: int = 15) -> float:
    return 1000 * statistics.median(measure() for _ in range(count))


def memory(pid: int, field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def cpu(pid: int) -> float:
    """Seconds on a core so far, of the threads that still live."""
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def cpu_share(pid: int, seconds: float) -> float:
    before = cpu(pid)
    time.sleep(seconds)
    return 100 * (cpu(pid) - before) / seconds


class Bench(Installed):
    """After `setup`, with a Python that has no site packages and a Telegram that is 100 ms away, over TLS."""

    def setUp(self) -> None:
        super().setUp()
        self.phone.close()
        self.phone, certificate = tls_telegram(self.folder, ONE_WAY)
        self.env.update(VCT_API_URL=self.phone.url, SSL_CERT_FILE=str(certificate))
        venv.create(self.folder / "bare", symlinks=True)
        self.bare = str(self.folder / "bare" / "bin" / "python")
        self.script = [self.bare, str(self.vct_home / "vct.py")]

    def wall(self, line: list[str], stdin: bytes = b"") -> float:
        options = {"cwd": self.project, "env": self.env, "capture_output": True, "check": True}
        return timed(lambda: subprocess.run(line, input=stdin, **options))

    def beside_yardstick(self, measure: Callable[[], float], count: int = 21) -> str:
        pairs = [(self.wall([self.bare, "-c", YARDSTICK]), measure()) for _ in range(count)]
        yardstick, result = map(statistics.median, zip(*pairs, strict=True))
        return f"{1000 * result:.0f} ms, {result / yardstick:.2f}×"

    def listed(self, line: list[str]) -> subprocess.Popen:
        process = self.spawn(program=line)
        for message in (
            {"id": 1, "method": "initialize", "params": HELLO},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/list"},
        ):
            process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
            process.stdin.flush()
            if "id" in message:
                assert b'"result"' in process.stdout.readline()
        return process

    def start(self) -> None:
        def until_listed() -> float:
            seconds = timed(lambda: self.listed(line))
            self.processes[-1].kill()
            self.processes[-1].wait()
            return seconds

        hook = json.loads((self.home / ".copilot" / "hooks" / "vct.json").read_text())["hooks"]["PreToolUse"][0]
        imported = [self.bare, "-I", "-S", "-c", IMPORT_LINE, str(self.vct_home)]
        row("Yardstick", f"{median_ms(lambda: self.wall([self.bare, '-c', YARDSTICK])):.0f} ms")
        for name, line, goal in (
            ("Minimal server on the `mcp` SDK", [sys.executable, "-c", SDK_SERVER], ""),
            ("`python vct.py serve`", [*self.script, "serve"], "0.85×; 24 MiB"),
            ("`serve` as a cached import", [*imported, "serve"], "0.85×; 24 MiB"),
        ):
            result, pid = self.beside_yardstick(until_listed, 11), self.listed(line).pid
            time.sleep(1)
            idle = (
                f"{memory(pid, 'VmRSS'):.0f} MiB idle ({memory(pid, 'VmHWM'):.0f} peak), {cpu_share(pid, 3):.2f}% CPU"
            )
            row(f"{name}, until its tools are listed", f"{result}; {idle}", goal)
        for name, settings in (("", ""), (", with a `vct.toml`", 'allow = ["ls"]')):
            self.settings(settings)
            payload = {"hook_event_name": "PreToolUse", "tool_name": "Read", "tool_input": {"path": "a.py"}}
            stdin = json.dumps({**payload, "cwd": str(self.project)}).encode()
            result = self.beside_yardstick(lambda stdin=stdin: self.wall(["/bin/sh", "-c", hook["command"]], stdin))
            row(f"The registered hook on a call that passes{name}", result, "0.6×")

    def until_card(self, start: Callable[[], subprocess.Popen]) -> float:
        seen, started, process = len(self.phone.messages), time.time(), start()
        card = suite.until(lambda: [each for each in self.phone.messages[seen:] if "Expires" in each["text"]])[0]
        process.terminate()
        process.wait()
        return card["at"] - started

    def commands(self) -> None:
        self.settings('allow = ["true"]')
        for arguments in (
            ["--version"],
            ["check", "git status"],
            ["mode"],
            ["log"],
            ["run", "true"],
            ["watch", "--list"],
        ):
            line = [*self.script, *arguments]
            row(f"`{' '.join(arguments)}`", self.beside_yardstick(lambda line=line: self.wall(line), 7))
        for arguments in (["notify", "hello"], ["--test"]):
            line = [*self.script, *arguments]
            row(
                f"`{' '.join(arguments)}`, connecting included",
                f"{median_ms(lambda line=line: self.wall(line), 5):.0f} ms",
            )
        gated = {"tool_name": "Bash", "tool_input": {"command": "make"}}
        for what, start in (
            ("`ask`", lambda: self.spawn("ask", "Which?", program=self.script)),
            ("The hook on a gated call", lambda: self.start_hook(**gated)),
        ):
            row(
                f"{what}, until its card arrives, connecting included",
                f"{median_ms(lambda start=start: self.until_card(start), 5):.0f} ms",
            )
        stop = median_ms(lambda: timed(lambda: self.finish(self.start_hook("Stop"))), 5)
        row("The hook when the agent stops, connecting included", f"{stop:.0f} ms")
        log = self.vct_home / "audit.jsonl"
        log.write_bytes(log.read_bytes() * (100_000_000 // log.stat().st_size))
        row("`log` of a 100 MB audit log", self.beside_yardstick(lambda: self.wall([*self.script, "log"]), 5))

    def tools(self) -> None:
        client, delays = self.serve(program=self.script), {}

        def note(what: str, seconds: float) -> None:
            delays.setdefault(what, []).append(1000 * (seconds - ONE_WAY))

        def arrival(tool: str, **arguments: object) -> tuple[int, dict, float]:
            seen, started = len(self.phone.messages), time.time()
            request = client.start(tool, **arguments)
            time.sleep(0.3)  # polling for it would compete for the cores
            message = suite.until(lambda: self.phone.messages[seen:])[-1]
            return request, message, message["at"] - started

        for _ in range(16):
            request, card, seconds = arrival("run_command", command="date +%s.%N", reason="bench")
            note("`run_command`: call to card", seconds)
            tapped = time.time()
            self.phone.tap(card, "Approve")
            time.sleep(0.3)
            note("`run_command`: tap to the command's start", float(client.text(request).split()[-1]) - tapped)
            request, card, seconds = arrival("ask_user", question="Which?", options=["a", "b"])
            note("`ask_user`: call to question", seconds)
            self.phone.tap(card, "a")
            client.text(request)
            time.sleep(0.3)
            for tool, arguments in (("notify", {"message": "**Done**"}), ("send_file", {"path": "small.txt"})):
                suite.put(self.project / "small.txt", "text\n" * 200)
                note(f"`{tool}`: call to message", arrival(tool, **arguments)[2])
        for what, values in delays.items():
            goal = {"card": "20 ms", "start": "25 ms"}.get(what.split()[-1], "")
            row(f"{what}, beyond the one-way trip", f"{statistics.median(values[1:]):.0f} ms", goal)
        source = Path(os.__file__).read_text()
        suite.put(self.project / "large.txt", source * (9_000_000 // len(source)))
        suite.put(self.project / "large.png", b"\x89PNG\r\n" + bytes(45_000_000))
        for what, tool, arguments in (
            ("`read_messages` with nothing waiting", "read_messages", {}),
            ("`notify` with 1 MB", "notify", {"message": (source * 40)[:1_000_000]}),
            ("`send_file` with 9 MB of text", "send_file", {"path": "large.txt"}),
            ("`send_file` with an image of 45 MB", "send_file", {"path": "large.png"}),
        ):
            seconds = timed(lambda tool=tool, arguments=arguments: client.call(tool, **arguments))
            row(f"{what}, whole call", f"{1000 * seconds:.0f} ms")

    def text(self) -> None:
        suite.put(Path(vct.home("vct.toml")), f"allow = {json.dumps(suite.ALLOWED)}")
        project, rng = vct.Project(str(self.project)), random.Random(1)
        usual = [
            "git status",
            "npm test -- --run",
            "cd web && npm ci | tail -5",
            'git commit -m "Fix it"',
            "rg -n x src",
        ]
        slowest = max(
            median_ms(lambda c=each: timed(lambda: vct.judge(c, "sh", project.root, project))) for each in usual
        )
        row("Judging the slowest of five usual commands", f"{slowest:.2f} ms", "1 ms")
        noise = "".join(rng.choices("ab1 \n'\"$()=:-/\\|;", k=1_000_000))
        shapes = ["a", "a ", "a;", "'a' ", "$(a) ", "sh|", "cd a;", "eval ", "token=", "token: 'a' ", "://a:", "curl "]
        texts = {f"`{shape}` repeated".replace("|", "\\|"): shape * 1_000_000 for shape in shapes}
        texts.update({"random text": noise, "Python source": Path(os.__file__).read_text() * 40})
        for name, work in (
            ("Judging", lambda text: vct.judge(text, "sh", project.root, project)),
            ("Masking", vct.mask),
        ):
            times = {
                shape: [timed(lambda t=text[:size], work=work: work(t)) for size in (125_000, 1_000_000)]
                for shape, text in texts.items()
            }
            worst = max(times, key=lambda shape: times[shape][1])
            growth = max(large / small for small, large in times.values() if large > 0.05)
            row(f"{name} 1 MB of Python source", f"{times['Python source'][1]:.2f} s")
            row(f"{name} 1 MB, worst of {len(texts)} shapes ({worst})", f"{times[worst][1]:.2f} s")
            row(f"{name} 8 times the text, worst growth", f"{growth:.1f}×", "8×")

    def output(self) -> None:
        for name, command in (("text", "yes a line of text | head -c 1G"), ("random bytes", "head -c 1G /dev/urandom")):
            client = self.serve(program=self.script)
            seconds = timed(lambda client=client, command=command: self.approved(client, command))
            time.sleep(2)
            row(
                f"A command that prints 1 GiB of {name}",
                f"{seconds:.1f} s, {memory(client.process.pid, 'VmHWM'):.0f} MiB peak",
                "45 MiB",
            )

    def watcher(self) -> subprocess.Popen:
        process = self.spawn("watch", program=self.script)
        suite.until(lambda: "watching" in process.errors.read_text())
        time.sleep(5)
        return process

    def reply_delay(self, path: Path, entry: Callable[[str], dict], is_hooked: bool = False) -> float:
        time.sleep(2.5 + random.random() / 2)
        if is_hooked:
            self.finish(self.start_hook("UserPromptSubmit", prompt="Go on", session_id=path.parent.name))
        mark, started = f"Reply {os.urandom(4).hex()}", time.time()
        self.append(path, suite.lines(entry(mark)))
        return self.phone.message(mark)["at"] - started - ONE_WAY

    def watch(self) -> None:
        window = self.home / ".config" / "Code" / "User" / "workspaceStorage" / "w"
        suite.put(window / "workspace.json", {"folder": self.project.as_uri()})
        start, sessions = (
            suite.event("session.start", context={"cwd": str(self.project)}),
            self.home / ".copilot" / "session-state",
        )
        for count in (500, 5000):
            for number in range(count // 2):
                state = suite.lines(suite.snapshot(suite.turn("a", "Old", "Old", age=9e6)))
                paths = [suite.put(window / "chatSessions" / f"c{number}.jsonl", state)]
                paths += [suite.put(sessions / f"s{number}" / "events.jsonl", suite.lines(start))]
                for path in [*paths, paths[1].parent]:
                    os.utime(path, (number + 1e9,) * 2)
            process = self.watcher()
            idle = f"{cpu_share(process.pid, 30):.2f}% CPU, {memory(process.pid, 'VmRSS'):.0f} MiB"
            row(f"`watch`, idle with {count:,} old chats", idle, "0.3%" if count == 500 else "")
            delay = max(self.reply_delay(paths[1], suite.said) for _ in range(5))
            row("… from the disk until a reply is on its way, worst of 5", f"{delay:.2f} s", "1 s")
            delay = max(self.reply_delay(sessions / f"s{n}" / "events.jsonl", suite.said) for n in range(5))
            row("… the same for the first change in an old chat, with no hook installed", f"{delay:.2f} s")
            delay = max(
                self.reply_delay(sessions / f"s{n}" / "events.jsonl", suite.said, is_hooked=True) for n in range(5, 10)
            )
            row("… the same with the hook", f"{delay:.2f} s", "1 s")
            process.kill()
        turns = [suite.turn(f"r{number}", "Old", "word " * 10_000, age=9e6) for number in range(2000)]
        for name, path, entries, entry in (
            (
                "event log",
                sessions / "large" / "events.jsonl",
                [start, *[suite.said("word " * 10_000, age=9e6)] * 2000],
                suite.said,
            ),
            (
                "change log",
                window / "chatSessions" / "large.jsonl",
                [suite.snapshot(*turns)],
                lambda mark: suite.push(["requests"], suite.turn(mark, "Go", mark)),
            ),
        ):
            suite.put(path, suite.lines(*entries))
            process = self.watcher()
            before = sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]))
            for _ in range(5):
                self.reply_delay(path, entry)
            ticks = sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15])) - before
            result = (
                f"{1000 * ticks / os.sysconf('SC_CLK_TCK') / 5:.0f} ms CPU, {memory(process.pid, 'VmHWM'):.0f} MiB peak"
            )
            row(f"An append to a 100 MB {name}, with 3 s of idling", result, "50 ms; 60 MiB")
            process.kill()
            path.unlink()


if __name__ == "__main__":
    for part in sys.argv[1:] or ["start", "commands", "tools", "text", "output", "watch"]:
        print(f"\n| {part.title()} | Result | Goal |\n| --- | --- | --- |")
        bench = Bench()
        bench.setUp()
        try:
            getattr(bench, part)()
        finally:
            bench.tearDown()
