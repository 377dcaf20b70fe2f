"""A harness folder with a helper module and data files."""

from tests.support.workspaces import harness

FILES = {
    "harness.py": harness(
        'def solve(self, query):\n    return {"label": self.model(words.ask(query))}', "import words"
    ),
    "words.py": 'def ask(query):\n    return open("data/prefix.txt").read() + query\n',
    "data/prefix.txt": "Route: ",
    "data/old.bin": "\0\1",
}


def write_folder(folder, files=FILES):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
