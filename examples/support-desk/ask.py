"""Stands in for the shop's backend, which has one key for all its customers: python ask.py CUSTOMER MESSAGE"""

import os
import sys

from runyard.client import Client
from runyard.v1.run_pb2 import RUN_STATE_WAITING

customer, message = sys.argv[1:]
client = Client("127.0.0.1:50051", api_key=os.environ["BACKEND_KEY"])
run = client.acting_for(customer).run(message, agent="desk")
print("A colleague will check this." if run.state == RUN_STATE_WAITING else run.output or run.error.message)
