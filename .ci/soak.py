"""A seeded soak: many processes on one bot, while everything that can go wrong does. Run it through .ci/isolated."""

import collections
import concurrent.futures
import contextlib
import json
import random
import re
import threading
import unittest
from pathlib import Path

from harness import suite

SEED, PROCESSES, REQUESTS = 1, 16, 2000
SECRET = "gh" + "p_" + "soak0Secret1" * 3
WAIT_S = 60
FAULTS = [
    suite.Refusal(429, "Too Many Requests: retry after 1", retry_after=1),
    suite.Refusal(500, "Internal Server Error"),
    *("html", "drop", "cut"),
]
CONFLICT = suite.Refusal(409, "Conflict: terminated by other getUpdates request")


class Soak(suite.Machine):
    def setUp(self):
        super().setUp()
        suite.PATIENCE = 2 * WAIT_S
        self.rng, self.done = random.Random(SEED), threading.Event()
        self.addCleanup(self.done.set)
        self.counts = collections.Counter()

    def keep(self, work, pause):
        def loop():
            while not self.done.wait(pause):
                work()

        threading.Thread(target=loop, daemon=True).start()

    def random_fault(self, method):
        if self.done.is_set() or self.rng.random() > 0.03:
            return None
        self.counts["faults"] += 1
        return self.rng.choice(FAULTS + [CONFLICT] * (method == "getUpdates"))

    def play_the_owner(self, intents, seen):
        """A stranger always taps Approve first. The owner then decides, and often taps again, on either button."""
        for card in self.phone.messages[len(seen) :]:
            seen.append(card)
            number = re.search(r"echo (\d+) ", card["first"]["text"])
            if number and "✅ Approve" in card["first"]["buttons"]:
                label = intents.setdefault(int(number[1]), self.rng.choice(["Approve", "Approve", "❌"]))
                self.phone.tap(card, "Approve", sender=suite.STRANGER)
                for each in [label, self.rng.choice(["Approve", "❌"])][: self.rng.randint(1, 2)]:
                    self.phone.tap(card, each)

    def window(self, numbers, results):
        """One request after the other, on a server that is started again whenever it was killed."""
        client = None
        for number in numbers:
            with contextlib.suppress(BrokenPipeError):
                client = client if client and client.process.poll() is None else self.serve()
                self.victims.add(client.process)
                command = f"echo {number} >> ran; TOKEN={SECRET}; echo $TOKEN; (setsid sleep 0.3 &)"
                request = client.run(command + "; (setsid sleep 777 &)" * (number % 50 == 0), timeout_s=WAIT_S)
                suite.until(lambda c=client, r=request: c.find(id=r) or c.process.poll() is not None)
                for response in client.find(id=request):
                    results[number] = response["result"]["content"][0]["text"]
                client.received.clear()

    def kill_one(self):
        living = [process for process in list(self.victims) if process.poll() is None]
        if living:
            self.counts["kills"] += 1
            self.rng.choice(living).kill()

    def orphans(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found += [path.parent.name] if f"HOME={self.home}\0".encode() in path.read_bytes() else []
        return found

    def test_requests(self):
        intents, seen, results, self.victims = {}, [], {}, set()
        self.phone.next_fault = self.random_fault
        self.keep(lambda: self.play_the_owner(intents, seen), 0.02)
        self.keep(self.kill_one, 1)
        with concurrent.futures.ThreadPoolExecutor(PROCESSES) as pool:
            list(pool.map(lambda first: self.window(range(first, REQUESTS, PROCESSES), results), range(PROCESSES)))
        self.done.set()
        for process in self.processes:
            process.kill()
        suite.until(lambda: not self.orphans(), self.orphans)
        ran = collections.Counter(map(int, (self.project / "ran").read_text().split()))
        outcomes = collections.Counter(text.partition(":")[0] for text in results.values())
        print(f"{dict(self.counts)}, {dict(outcomes)}, {len(ran)} ran")
        self.assertEqual([number for number in ran if intents.get(number) != "Approve" or ran[number] > 1], [])
        expected = {"Approve": "approved", "❌": "denied"}
        lost = {
            n: text for n, text in results.items() if n in intents and not text.startswith(expected[intents[n]] + ":")
        }
        self.assertEqual(lost, {})
        self.assertEqual([n for n, text in results.items() if text.startswith("approved") and n not in ran], [])
        self.assertGreater(len(results), 0.8 * REQUESTS)
        stored = b"".join(path.read_bytes() for path in self.vct_home.glob("*.*")).decode(errors="replace")
        self.assertNotIn(SECRET[4:], json.dumps(self.phone.calls) + stored + self.errors())


if __name__ == "__main__":
    unittest.main()
