"""Groups the failures in Inspect's logs: group_inspect.py FOLDER. Prints the trials read and the seconds."""

import sys
import time

from inspect_ai.analysis import samples_df

started = time.perf_counter()
frame = samples_df(sys.argv[1], quiet=True)
frame[frame["score_match"] != "C"].groupby(["eval_id", "target"]).size()
print(len(frame), time.perf_counter() - started)
