import re

from tests.support.provider import call, steps_taken

EXAMPLE = "nightly-research"


def model(body):
    """Knows a fee only from the page that it fetched, or from a memory that it was given."""
    messages = [message["content"] or "" for message in body["messages"]]
    if "tools" not in body:
        return f"Briefing: {messages[-1].splitlines()[0]}"
    step = steps_taken(body)
    if step < 2:
        page = "index" if step == 0 else "fees"
        return call("web_fetch", url=re.search(rf"http://[\d.:]+/{page}\.html", messages[-1])[0])
    number, fee = re.search(r'label="(\d+)".*costs (\d+) euros', messages[5], re.DOTALL).groups()
    if step == 2:
        return call("note_finding", finding=f"The harbour's berth fee is {fee} euros.")
    earlier = re.search(r"berth fee is (\d+) euros", messages[1])
    return f"A berth costs {fee} euros [{number}], " + (
        f"up from {earlier[1]}." if earlier else "with no earlier note."
    )


async def test_the_second_night_remembers_the_first(reader, provider):
    await reader.step()
    assert "Briefing: A berth costs 40 euros [2], with no earlier note." in await reader.step()

    await reader.step()
    assert "Briefing: A berth costs 55 euros [2], up from 40." in await reader.step()
    report = (reader.folder / "report.md").read_text()
    assert "up from 40" in report
    assert re.search(r"\[2\] http://[\d.:]+/fees\.html", report)

    calls = len(provider.received)
    assert "COST_LIMIT" in await reader.step(fails=True)
    assert len(provider.received) == calls

    await reader.step()
    assert not reader.steps
