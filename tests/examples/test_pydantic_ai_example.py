import re

from tests.support.provider import call, steps_taken

EXAMPLE = "pydantic-ai"


def model(body):
    """Follows its instructions, and knows an order's state only from `lookup`."""
    instructions, asked, last = (body["messages"][at]["content"] for at in (0, 1, -1))
    order, step = int(re.search(r"order (\d)", asked)[1]), steps_taken(body)
    if step == 0:
        return call("lookup", order=order)
    if step == 1 and ("lost" if "only if it is lost" in instructions else "euros") in last:
        return call("refund", order=order)
    return call("final_result", message=last, refunded=step == 2)


async def test_it_is_tested_run_and_compared(reader):
    assert "2 passed" in await reader.step()

    said = await reader.step()
    assert "generous wants to call generous.refund" in said and "It waits." in said
    assert '{"message":"Paid 40 euros.","refunded":true}' in said

    said = await reader.step()
    assert re.search(r"careful +2 of 2.*\n.*generous +1 of 2", said) and "1 better, 0 worse" in said, said
    assert "within the noise" in said

    assert '{"message":"Paid 40 euros.","refunded":true}' in await reader.step()
    assert (reader.folder / "refunds.txt").read_text() == "ann 7 40\n"
    assert not reader.steps
