"""Draws docs/conversation.svg from the messages that vct sends to the fake Telegram. Run it through .ci/isolated."""

import html
import re
import textwrap

from harness import suite

WIDTH, LINE, COLUMNS = 400, 19, 46
FONTS = {"pre": 'font-family="monospace" font-size="13"', "bold": 'font-weight="bold"'}
FONTS["code"] = FONTS["pre"]


def conversation() -> list[dict]:
    machine = suite.Machine()
    machine.setUp()
    phone, client = machine.phone, machine.serve()
    machine.settings('project_name = "shop"')
    suite.put(machine.project / "Makefile", "test:\n\t@echo 41 passed\n")
    machine.watch()

    def hook(command: str, reason: str) -> None:
        machine.start_tool("Bash", {"command": command, "description": reason})
        phone.card(command)

    machine.approved(client, "make test", reason="Check the discounts")
    phone.message("41 passed")
    request = client.start("ask_user", question="Round discounts **up** or **down**?", options=["Up", "Down"])
    phone.tap(phone.message("Round"), "Down")
    client.text(request)
    phone.message("Answered")
    prompt = phone.say("Now push the branch")
    client.call("read_messages", wait_s=10)
    hook("git push origin discounts", "The owner asked for it")
    messages = sorted([*phone.messages, prompt], key=lambda message: message["message_id"])
    messages = [{**each, "text": each["text"].replace(str(machine.project), "/home/me/shop")} for each in messages]
    machine.tearDown()
    return messages


def styled(line: str, styles: list[tuple[str, str]]) -> str:
    line = html.escape(line)
    for kind, text in styles:
        piece = "/home/me/shop" if text.startswith("/") else html.escape(text)
        if kind in FONTS:
            line = re.sub(
                rf"(?<![\w/>]){re.escape(piece)}(?!\w)", rf"<tspan {FONTS[kind]}>\g<0></tspan>", line, count=1
            )
    return line


def bubble(message: dict, top: int) -> tuple[list[str], int]:
    """The shapes of one message, and where the next begins."""
    lines = [part for line in message["text"].split("\n") for part in textwrap.wrap(line, COLUMNS) or [""]]
    left, width, colour = (180, WIDTH - 190, "#e2f7cb") if "from" in message else (10, WIDTH - 40, "#fff")
    height = LINE * len(lines) + 14
    shapes = [f'<rect x="{left}" y="{top}" width="{width}" height="{height}" rx="12" fill="{colour}"/>']
    for number, line in enumerate(lines, 1):
        shapes.append(
            f'<text x="{left + 12}" y="{top + LINE * number + 2}">{styled(line, message.get("styled", []))}</text>'
        )
    top += height + 3
    for row in message.get("rows", []):
        step = (width + 3) / len(row)
        for number, button in enumerate(row):
            x = left + step * number
            shapes.append(f'<rect x="{x}" y="{top}" width="{step - 3}" height="30" rx="8" fill="#5b7f9e"/>')
            label = html.escape(button["text"])
            shapes.append(f'<text x="{x + step / 2}" y="{top + 20}" text-anchor="middle" fill="#fff">{label}</text>')
        top += 33
    return shapes, top + 7


if __name__ == "__main__":
    shapes, top = [], 10
    for message in conversation():
        more, top = bubble(message, top)
        shapes += more
    font = 'font-family="sans-serif" font-size="14"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {top}" width="{WIDTH}" {font}>'
    background = f'<rect width="{WIDTH}" height="{top}" rx="14" fill="#c9dbe8"/>'
    suite.put(suite.HERE / "docs" / "conversation.svg", "\n".join([svg, background, *shapes, "</svg>\n"]))
