import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

client = OpenAI()


def ask(text):
    messages = [{"role": "user", "content": f"{text} found it"}]
    return client.chat.completions.create(model="chat", messages=messages).choices[0].message.content


def run(text):
    forked = multiprocessing.get_context("fork").Process(target=ask, args=[text])
    forked.start()
    forked.join()
    with ThreadPoolExecutor() as pool:
        answers = set(pool.map(ask, [text] * 3))
    [answer] = answers | {subprocess.check_output([sys.executable, __file__, text], text=True).strip()}
    return answer


if __name__ == "__main__":
    print(ask(sys.argv[1]))
