"""Load-tests `ledom serve` on loopback, compares every reply with `ledom.load`'s, and prints one JSON report.

    python tools/soak_server.py runs/demo/run --clients 200 --seconds 300

The exit status is 1 if a reply is wrong or lost, or if a disconnected client's sequences remain in the server.
Rounding depends on the batch, so a request that differs is counted as `near_tie` instead of `wrong` if the Python
call's own result changes with a relative change of 1e-5 in the temperature.
`overhead` is CPU time per request, with one client: the server process's, and that of the same Python call.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil

import ledom
from ledom.inference.language_model import LanguageModel
from ledom.serve.listener import API_KEY_VARIABLE

WORDS = ["the", "answer", "is", "42", "therefore", "x", "=", "café", "of", "and", "sum", ".", "\n", "数", "def", "f"]
DISCONNECT_PROBABILITY = 0.05
REQUEST_TIMEOUT_SECONDS = 120


class Case(NamedTuple):
    """A request, and the texts and total log-probabilities that the Python interface returns for it."""

    body: dict[str, Any]
    texts: list[str]
    logprobs: list[float]


def build_case(lm: LanguageModel, rng: random.Random) -> Case:
    """Return a random request: one in five scores its prompt, and the others generate."""
    prompt = " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    if rng.random() < 0.2:
        return Case({"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1}, [prompt], [lm.logprob(prompt)])
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": rng.randint(1, 48), "n": rng.choice([1, 1, 1, 3])}
    body |= {"temperature": rng.choice([0, 0.7, 1]), "top_p": rng.choice([0.9, 1]), "logprobs": 0}
    return complete_case(lm, body | {"seed": rng.randrange(2**32), "stop": rng.choice([[], [".", "\n"]])})


def complete_case(lm: LanguageModel, body: dict[str, Any]) -> Case:
    options = {name: body[name] for name in ("temperature", "top_p", "seed", "stop")}
    (completions,) = lm.complete([body["prompt"]], max_new_tokens=body["max_tokens"], samples=body["n"], **options)
    return Case(body, [item.text for item in completions], [item.logprob for item in completions])


def is_near_tie(lm: LanguageModel, case: Case) -> bool:
    return bool(temperature := case.body.get("temperature", 0)) and any(
        complete_case(lm, case.body | {"temperature": temperature * factor}).texts != case.texts
        for factor in (1 - 1e-5, 1 + 1e-5)
    )


def is_expected_reply(case: Case, reply: dict[str, Any]) -> bool:
    texts = [choice["text"] for choice in reply["choices"]]
    logprobs = [sum(choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]
    return texts == case.texts and np.allclose(logprobs, case.logprobs, atol=1e-3)


@contextmanager
def start_server(model: str) -> Iterator[tuple[psutil.Process, str]]:
    """Yield the server's process and its URL, without a path."""
    environment = {name: value for name, value in os.environ.items() if name != API_KEY_VARIABLE}
    command = [sys.executable, "-m", "ledom", "serve", model, "--port", "0", "--precision", "fp32"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if match := re.search(r"(http://\S+)/v1$", line):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                    yield psutil.Process(process.pid), match[1]
                    return
            sys.exit("the server exited before it was ready")
        finally:
            process.terminate()
            if process.wait():
                sys.exit(f"the server exited with status {process.returncode}")


async def post_completion(session: aiohttp.ClientSession, body: dict[str, Any]) -> dict[str, Any]:
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        return await response.json()


async def measure_overhead(session: aiohttp.ClientSession, server: psutil.Process, lm: LanguageModel) -> dict[str, Any]:
    """Return CPU milliseconds per request by output length. The two sides alternate, so both see the same load."""
    report, round_count, request_count = {}, 5, 10
    for token_count in 1, 16:
        body = {"prompt": "the answer is 42.", "max_tokens": token_count, "min_tokens": token_count, "temperature": 0}
        python_seconds, server_start_seconds = 0.0, sum(server.cpu_times()[:2])
        for _ in range(round_count):
            for _ in range(request_count):
                await post_completion(session, body)
            start_seconds = time.process_time()
            for _ in range(request_count):
                lm.generate("the answer is 42.", max_new_tokens=token_count, min_new_tokens=token_count)
            python_seconds += time.process_time() - start_seconds
        seconds = {"python_ms": python_seconds, "server_ms": sum(server.cpu_times()[:2]) - server_start_seconds}
        report[f"{token_count} tokens"] = {
            name: round(1000 * value / (round_count * request_count), 1) for name, value in seconds.items()
        }
    return report


async def run_client(
    session: aiohttp.ClientSession, cases: list[Case], rng: random.Random, deadline: float, counts: Counter[str]
) -> list[Case]:
    """Send requests until `deadline`, and return those whose reply differs. A timeout closes the connection."""
    mismatches = []
    while time.monotonic() < deadline:
        case, will_disconnect = rng.choice(cases), rng.random() < DISCONNECT_PROBABILITY
        try:
            async with asyncio.timeout(rng.uniform(0, 0.5) if will_disconnect else REQUEST_TIMEOUT_SECONDS):
                reply = await post_completion(session, case.body)
        except (TimeoutError, aiohttp.ClientError) as error:
            counts["disconnected" if will_disconnect and isinstance(error, TimeoutError) else "lost"] += 1
        else:
            if is_expected_reply(case, reply):
                counts["correct"] += 1
            else:
                mismatches.append(case)
                print(f"expected {case}, got {[choice['text'] for choice in reply['choices']]}", file=sys.stderr)
    return mismatches


async def run_soak(lm: LanguageModel, server: psutil.Process, url: str, args: argparse.Namespace) -> dict[str, Any]:
    cases = [build_case(lm, random.Random(seed)) for seed in range(args.cases)]
    counts, resident_mib = Counter(correct=0, wrong=0, near_tie=0, lost=0, disconnected=0), []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await post_completion(session, cases[0].body)  # warm-up
        overhead = await measure_overhead(session, server, lm)
        deadline = time.monotonic() + args.seconds
        clients = [
            asyncio.create_task(run_client(session, cases, random.Random(seed), deadline, counts))
            for seed in range(args.clients)
        ]
        while True:
            resident_mib.append(round(server.memory_info().rss / 2**20))
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                break
            await asyncio.sleep(min(60, remaining_seconds))
        for mismatches in await asyncio.gather(*clients):
            counts.update("near_tie" if is_near_tie(lm, case) else "wrong" for case in mismatches)
        await asyncio.sleep(1)  # for the last disconnect to reach the server
        async with session.get("/health") as response:
            counts["remaining_sequences"] = (await response.json())["sequences"]
    return {**counts, "resident_mib_by_minute": resident_mib, "overhead": overhead}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--cases", type=int, default=300, help="the number of distinct requests")
    args = parser.parse_args()
    with start_server(args.model) as (server, url):
        report = asyncio.run(run_soak(ledom.load(args.model, precision="fp32"), server, url, args))
        print(json.dumps(report))
    sys.exit(bool(report["wrong"] or report["lost"] or report["remaining_sequences"]))


if __name__ == "__main__":
    main()
