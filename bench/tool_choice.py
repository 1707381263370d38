"""How often a model picks the right tool and arguments, through the default agent of a real mesh.

Usage: python -m bench.tool_choice [provider/model]
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ruamel.yaml import YAML

from runyard.ext import Extension, tool
from runyard.router.endpoints import LOCAL_MODEL
from tests.support.fixed_day import fixed_day
from tests.support.mesh import running_mesh
from tests.support.runs import of_kind

REQUESTS = Path(__file__).with_suffix(".yaml")
DEFAULTS = {"days": 1}


@tool(effect="read")
async def order_status(order_id: str) -> str:
    """Looks up where an order is.

    Args:
        order_id: Such as Z-1234.
    """
    return "It has shipped, and arrives tomorrow."


@tool(effect="read")
async def weather_forecast(city: str, days: int = 1) -> str:
    """Gives the weather forecast for a city.

    Args:
        city: The city's name.
        days: How many days to cover, starting today.
    """
    return "Dry, 14 degrees."


@tool(effect="read")
async def convert_currency(amount: float, source: str, target: str) -> str:
    """Converts money from one currency to another.

    Args:
        amount: How much to convert.
        source: The three-letter code of the currency to convert from.
        target: The three-letter code of the currency to convert to.
    """
    return f"{amount * 1.1:.2f} {target}"


@tool(effect="write", approval="none")
async def send_email(to: str, subject: str, body: str) -> str:
    """Sends an email.

    Args:
        to: The recipient's address.
        subject: The subject line.
        body: The message.
    """
    return "Sent."


def matches(wanted, given, result):
    match wanted:
        case {"makes": number}:
            return not result.is_error and result.result.removesuffix(".0") == str(number)
        case {"has": words}:
            return all(word.lower() in str(given).lower() for word in words)
        case str():
            return str(given).strip().lower() == wanted.lower()
    return given == wanted


def is_right(events, name, wanted):
    """The run made that call and no other, so a second try after an error counts as a miss."""
    calls, results = of_kind(events, "tool_started"), of_kind(events, "tool_finished")
    if [call.tool for call in calls] != [name] or len(results) != 1 or results[0].is_error:
        return False
    given = DEFAULTS | json.loads(calls[0].arguments_json)
    return all(matches(value, given.get(key), results[0]) for key, value in wanted.items())


async def main(model=f"local/{LOCAL_MODEL}"):
    requests = YAML(typ="safe").load(REQUESTS)
    shop = Extension("shop", tools=[order_status, weather_forecast, convert_currency, send_email])
    verdicts, seconds = [], []
    with tempfile.TemporaryDirectory() as folder:
        async with running_mesh(extensions=[shop], data_dir=folder, models={"default": model}) as mesh:
            for name, cases in requests.items():
                for request, wanted in cases:
                    started = time.monotonic()
                    events = await mesh.events(request, options={"tools": list(requests)})
                    seconds.append(time.monotonic() - started)
                    verdicts.append(is_right(events, name, wanted))
                    run = events[-1].run_finished.run
                    calls = [f"{call.tool} {call.arguments_json}" for call in of_kind(events, "tool_started")]
                    did = " ".join(" ".join(calls or [run.output, run.error.message]).split())
                    print(f"{'right' if verdicts[-1] else 'WRONG'}  {request}\n       {did[:200]}", flush=True)
    print(f"{model}: {sum(verdicts)} of {len(verdicts)} right; the median run took {statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    with fixed_day():
        asyncio.run(main(*sys.argv[1:]))
