from tests.support.provider import call, steps_taken

EXAMPLE = "tutorial.md"


def model(body):
    return f"I was told: {body['messages'][-1]['content']}" if steps_taken(body) else call("refund", order=1042)


async def test_two_crashes_and_one_refund(reader):
    await reader.step()
    # The command exits with 3, since the run waits.
    assert 'arguments: {"order":1042}' in await reader.step(fails=True)
    assert "clerk wants to call refund." in await reader.step()
    assert not (reader.folder / "paid.txt").exists()

    assert "Nobody knows whether this call to refund took effect." in await reader.step()
    assert "I was told: Order 1042 was refunded." in await reader.step()
    said = await reader.step()
    assert "succeeded" in said and "the run was taken over" in said
    assert (reader.records("paid.txt"), reader.steps) == ([{"order": 1042}], [])
