"""Asks through OpenAI's own client: python openai_client.py MESSAGE"""

import os
import sys
import time

from openai import OpenAI

client = OpenAI(
    base_url="http://127.0.0.1:8080/v1",
    api_key=os.environ["KEY"],
    default_headers={"runyard-credentials": f"kube={os.environ['KUBE_TOKEN']}"},
)

response = client.responses.create(model="ops", input=sys.argv[1])
while [wait["kind"] for wait in response.runyard["waits"]] == ["question"]:
    answer = input(f"{response.output_text}\n> ")
    # In the background, a response stays open while a reviewer decides.
    response = client.responses.create(model="ops", input=answer, previous_response_id=response.id, background=True)
    while response.status in ("queued", "in_progress"):
        time.sleep(0.5)
        response = client.responses.retrieve(response.id)
print(response.output_text)
