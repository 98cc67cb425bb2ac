"""What the checks with real clients share: the test suite's machine, the installed tools and a scripted model."""

import http.server
import itertools
import json
import os
import re
import ssl
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

TOOLS = Path(os.environ.get("VCT_TOOLS") or Path.home() / ".cache" / "vct-tools")  # before the suite moves HOME
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import test_vct as suite

Json = dict[str, Any]
SCRIPT = [sys.executable, str(suite.HERE / "vct.py")]


def tls_telegram(folder: Path, one_way: float = 0) -> tuple[suite.Telegram, Path]:
    """A fake Telegram behind TLS, and its certificate."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=fake -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], capture_output=True, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return suite.Telegram(one_way, tls), certificate


class Model:
    """An OpenAI-compatible endpoint that plays `steps`: a text, or a pair of tool name pattern and arguments."""

    def __init__(self) -> None:
        self.steps: list[str | tuple[str, Json]] = []
        self.requests: list[Json] = []
        self.ids = itertools.count(1)
        model = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def log_message(self, *args: object) -> None:
                pass

            def do_POST(self) -> None:
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                events = (model.responses if self.path.endswith("/responses") else model.completions)(request)
                body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
                body = body if request.get("stream") else json.dumps(events[0])
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream" if request.get("stream") else "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body.encode())

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/v1"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def next_step(self, request: Json) -> tuple[str, Json | None]:
        """A text or a call. A request that offers no tools is the client asking for a title."""
        offered = []
        for tool in request.get("tools") or []:
            inner = [{"name": each["name"], "namespace": tool["name"]} for each in tool.get("tools", [])]
            offered += inner or [{"name": tool.get("function", tool).get("name", "")}]
        if not offered:
            return "Scripted chat", None
        self.requests.append(request)
        step = self.steps.pop(0) if self.steps else "Out of script."
        if isinstance(step, str):
            return step, None
        tool = next((each for each in offered if re.search(step[0], each["name"])), {"name": step[0]})
        return "", {**tool, "arguments": json.dumps(step[1])}

    def completions(self, request: Json) -> list[Json]:
        text, call = self.next_step(request)
        calls = [{"index": 0, "id": f"call_{next(self.ids)}", "type": "function", "function": call}]
        message = {"role": "assistant", "content": text, **({"tool_calls": calls} if call else {})}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        base = {"id": f"reply_{next(self.ids)}", "created": 1, "model": request["model"], "usage": usage}
        end = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
        if not request.get("stream"):
            return [{**base, "object": "chat.completion", "choices": [{**end, "message": message}]}]
        choices = ({"index": 0, "delta": message, "finish_reason": None}, {**end, "delta": {}})
        return [{**base, "object": "chat.completion.chunk", "choices": [choice]} for choice in choices]

    def responses(self, request: Json) -> list[Json]:
        text, call = self.next_step(request)
        name = f"item_{next(self.ids)}"
        said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        item = {"id": name, **({"type": "function_call", "call_id": name, **call} if call else said)}
        return [
            {"type": "response.created", "response": {"id": name}},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": {"id": name}},
        ]

    def saw(self) -> str:
        """The conversation as the model last got it."""
        return json.dumps(self.requests[-1].get("messages") or self.requests[-1]["input"], ensure_ascii=False)


class Installed(suite.Machine):
    """A machine on which `setup` has run. From then on the bot is known only through VCT_HOME."""

    def setUp(self) -> None:
        super().setUp()
        suite.PATIENCE = 90
        self.model = Model()
        self.addCleanup(self.model.server.server_close)
        self.before_setup()
        process = self.spawn("setup", program=SCRIPT)
        self.phone.tap(self.phone.card(), "Approve")
        self.assertEqual(self.finish(process)[0], 0)
        self.phone.messages.clear()
        del self.env["TELEGRAM_BOT_TOKEN"], self.env["TELEGRAM_USER_ID"]
        self.entry = json.loads((self.home / ".copilot" / "mcp-config.json").read_text())["mcpServers"]["vct"]

    def before_setup(self) -> None:
        pass

    def play_the_owner(self) -> None:
        """Answer the calls of THREE_CALLS."""
        self.phone.tap(self.phone.card("approved.txt"), "Approve")
        self.phone.tap(self.phone.card("denied.txt"), "with note")
        self.phone.say("use the makefile", reply_to=self.phone.message("What should the agent know?"))
        self.phone.tap(self.phone.message("Which colour?", "teal"), "teal")

    def assert_three_results(self, seen: str) -> None:
        self.assertEqual([path.name for path in self.project.glob("*.txt")], ["approved.txt"])
        self.assertRegex(seen, "(?s)exit code 0.*answer-42.*note: use the makefile.*The owner answered: teal")


THREE_CALLS: list[tuple[str, Json]] = [
    ("run_command", {"command": "echo answer-$((6 * 7)) | tee approved.txt", "reason": "to see it run"}),
    ("run_command", {"command": "touch denied.txt", "reason": "to see it denied"}),
    ("ask_user", {"question": "Which colour?", "options": ["red", "teal"]}),
]
