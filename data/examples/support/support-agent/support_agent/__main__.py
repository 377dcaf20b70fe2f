import sys

from support_agent.agent import triage

print(triage(" ".join(sys.argv[1:])))
