"""The LangGraph agent, which Aegra serves too."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from bench.cost.load import INSTRUCTIONS
from bench.cost.peers.tools import calculator

graph = create_agent(ChatOpenAI(model="scripted"), [calculator], system_prompt=INSTRUCTIONS)
