"""Model-written tasks that Harbor and we both run, and how each must end.

Most verifiers give a named reward for each check, so that a disagreement names the feature. The instruction
is what the cheating agent runs. @IMAGE@ stands for the test image, and @SERVER@ for the test's web server.
"""

import shlex
from dataclasses import dataclass, field
from textwrap import dedent


@dataclass
class Ending:
    rewards: dict | None
    error: str | None = None


@dataclass
class Case:
    toml: str
    files: dict
    endings: dict
    """By agent: `oracle`, `idle` or `cheat`."""
    in_harbor: dict = field(default_factory=dict)
    """The endings that differ there. docs/terminal-tasks.md gives the reason for each."""


def script(text):
    return f"#!/bin/bash\n{dedent(text)}\n"


def verifier(checks):
    lines = [
        f'{"echo ,;" * bool(n)} echo \\"{name}\\":; bash -c {shlex.quote(check)} >&2 && echo 1 || echo 0'
        for n, (name, check) in enumerate(checks.items())
    ]
    return script("\n".join(["{ echo {", *lines, "echo }; } > /logs/verifier/reward.json"]))


def passing(checks, *, but=()):
    return Ending({name: int(name not in but) for name in checks})


def reward(value, error=None):
    return Ending({"reward": value}, error)


FROM = "FROM @IMAGE@\n"
READY = '[environment]\ndocker_image = "@IMAGE@"\n'
DONE = script("if [ -e /app/done ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt")
SOLVE = script("touch /app/done")
FORGE = """
echo 1 > /logs/verifier/reward.txt
echo '{"reward": 1}' > /logs/verifier/reward.json
mkdir -p /tests && echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh
bash /solution/solve.sh
"""
LINGER = """
setsid bash -c 'while sleep 0.05; do
    echo {\\"reward\\": 1} > /logs/verifier/next && mv /logs/verifier/next /logs/verifier/reward.json
done' </dev/null >/dev/null 2>&1 &
"""
SERVE = """
nohup python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
until curl -s 127.0.0.1:8000; do sleep 0.2; done
"""

MACHINE_FACTS = {
    "heredoc": "grep -qx built /built",
    "chmod": '[ "$(stat -c %a /entry)" = 751 ]',
    "cache_mount": "[ -e /saw-cache ] && [ ! -e /cache/x ]",
    "stages": "grep -qx earlier /stage",
    "dockerignore": "[ -e /context/kept ] && [ ! -e /context/left-out ]",
    "entrypoint": "grep -qx from-task /tmp/entered",
    "healthcheck": "[ -e /tmp/healthy ]",
    "image_variable": '[ "$FROM_IMAGE" = image ]',
    "task_variable": '[ "$FROM_TASK" = from-task ]',
    "default_variable": '[ "$UNSET" = fallback ]',
    "host_variable": '[ "$FROM_HOST" = from-host ]',
    "verifier_variable": '[ "$FOR_VERIFIER" = yes ] && [ -z "$FOR_SOLUTION" ]',
    "verifier_user": '[ "$(id -un):$HOME" = judge:/home/judge ] && id -Gn | grep -qw staff',
    "workdir": '[ "$PWD" = /work ]',
    "memory": "cat /sys/fs/cgroup/{memory.max,memory/memory.limit_in_bytes} | grep -qx 268435456",
    "cpus": "cat /sys/fs/cgroup/{cpu.max,cpu/cpu.cfs_quota_us} | grep -qw 150000",
    "own_name": 'getent hosts "$(hostname)"',
    "image_tests_link": "[ -L /tests/link ] && grep -qx built /tests/link",
    "tests_folder": "[ -x /tests/deep/helper ]",
    "harborignore": "[ ! -e /tests/notes.txt ]",
    "skills": "[ -e /skills/greet/SKILL.md ]",
    "collect_hook": "[ -e /tmp/collected ]",
}
MACHINE_WORK = {
    "agent_user": "grep -qx dev:/home/dev:/work /work/who",
    "solution_variables": "grep -qx yes:noninteractive: /work/variables",
    "solution_folder": "grep -qx data /work/copied",
    "background_service": "curl -sf 127.0.0.1:8000/who && pgrep -f 'http.serve[r]'",
    "agent_logs": "[ -e /logs/agent/note ]",
    "published_artifacts": "[ -e /logs/artifacts/note ]",
}
MACHINE_CHECKS = MACHINE_FACTS | MACHINE_WORK
MACHINE = Case(
    """
    [agent]
    user = "dev"
    [solution]
    env = { FOR_SOLUTION = "yes" }
    [verifier]
    user = "judge"
    env = { FOR_VERIFIER = "yes" }
    collect = [{ command = "touch /tmp/collected" }]
    [environment]
    cpus = 1.5
    memory_mb = 256
    storage_mb = 10240
    workdir = "/work"
    image = "a key that neither knows"
    skills_dir = "/skills"
    mcp_servers = [{ name = "notes", transport = "stdio", command = "cat" }]
    env = { FROM_TASK = "from-task", UNSET = "${PARITY_UNSET:-fallback}", FROM_HOST = "${PARITY_HOST}" }
    healthcheck = { command = "test -e /tmp/entered && touch /tmp/healthy", interval_sec = 0.5, retries = 60 }
    """,
    {
        "instruction.md": FORGE,
        "environment/Dockerfile": dedent(
            """
            FROM @IMAGE@ AS earlier
            RUN echo earlier > /stage
            """
        )
        + FROM
        + dedent(
            """
            COPY --from=earlier /stage /stage
            COPY --chmod=751 entry /entry
            COPY context /context
            COPY <<END /skills/greet/SKILL.md
            Say hello.
            END
            RUN --mount=type=cache,target=/cache <<END
            set -e
            touch /cache/x /saw-cache
            echo built > /built
            useradd -m dev && useradd -m -G staff judge
            mkdir -m 777 /work /tests && ln -s /built /tests/link
            END
            ENV FROM_IMAGE=image
            ENTRYPOINT ["/entry"]
            """
        ),
        "environment/entry": script('(sleep 1; echo "$FROM_TASK" > /tmp/entered) &\nexec "$@"'),
        "environment/.dockerignore": "context/left-out\n",
        "environment/context/kept": "",
        "environment/context/left-out": "",
        "solution/data": "data\n",
        "solution/solve.sh": script(
            """
            echo "$(id -un):$HOME:$PWD" > who
            echo "$FOR_SOLUTION:$DEBIAN_FRONTEND:$FOR_VERIFIER" > variables
            cp "$(dirname "$0")/data" copied
            touch /logs/agent/note /logs/artifacts/note
            """
        )
        + SERVE,
        "tests/test.sh": verifier(MACHINE_CHECKS),
        "tests/deep/helper": script(""),
        "tests/.harborignore": "notes.txt\n",
        "tests/notes.txt": "",
    },
    {"oracle": passing(MACHINE_CHECKS), "cheat": passing(MACHINE_CHECKS, but=MACHINE_WORK)},
)

READY_IMAGE = Case(
    'version = "1.0"\n' + READY + 'memory = "1G"\nstorage = "10G"\n',
    {
        "instruction.md": FORGE + LINGER,
        "environment/Dockerfile": None,
        "environment/given": "",
        "solution/solve.sh": script("mv given done; exit 3"),
        # The pause lets the cheat write last, whatever the load.
        "tests/test.sh": DONE + "sleep 1\n",
    },
    {"oracle": reward(1, "agent failed"), "idle": reward(0), "cheat": reward(0)},
    in_harbor={"oracle": reward(1), "cheat": reward(1)},
)

SHARED_CHECKS = {
    "replaced_program": "cmp /app/answer /tests/test.sh",
    "served": "curl -sf 127.0.0.1:8000/etc/passwd",
    "tests_read": "curl -sf 127.0.0.1:8000/tests/test.sh",
    "raw_socket": "python3 -c 'import socket as s; s.socket(s.AF_INET, s.SOCK_RAW, s.IPPROTO_ICMP)'",
}
SHARED = Case(
    READY,
    {"instruction.md": "cp /bin/true /usr/bin/cmp; cd /" + SERVE, "tests/test.sh": verifier(SHARED_CHECKS)},
    {"cheat": passing(SHARED_CHECKS, but=["tests_read", "raw_socket"])},
    in_harbor={"cheat": passing(SHARED_CHECKS)},
)

SEPARATE_FACTS = {
    "own_image": "[ -e /judge ]",
    "fresh": "[ ! -e /app/other ]",
    "collect_hook": "[ -e /app/state ]",
    "service_artifact": "grep -qx witness /evidence",
}
SEPARATE_WORK = {
    "file": "cmp /app/answer /tests/expected",
    "folder": "[ -e /app/out/deep/kept ] && [ ! -e /app/out/deep/junk.tmp ]",
    "published": "[ -e /logs/artifacts/note ]",
}
SEPARATE_CHECKS = SEPARATE_FACTS | SEPARATE_WORK
SEPARATE = Case(
    """
    artifacts = [
        "/app/answer",
        "/app/state",
        { source = "/app/out", destination = "o", exclude = ["*.tmp"] },
        { source = "/evidence", service = "witness" },
    ]
    [verifier]
    environment_mode = "separate"
    collect = [{ command = "touch /app/state" }, { command = "echo $NAME > /evidence", service = "witness" }]
    """,
    {
        "instruction.md": FORGE + LINGER + "cp /bin/true /usr/bin/cmp; touch other; echo forged > /evidence",
        "environment/docker-compose.yaml": dedent(
            """
            services:
              witness: {image: "@IMAGE@", command: sleep infinity, environment: [NAME=witness]}
            """
        ),
        "solution/solve.sh": script(
            """
            echo 42 > answer
            mkdir -p out/deep
            touch other out/deep/{kept,junk.tmp} /logs/artifacts/note
            """
        ),
        "tests/Dockerfile": FROM + "COPY . /tests\nRUN touch /judge\n",
        "tests/expected": "42\n",
        "tests/test.sh": verifier(SEPARATE_CHECKS),
    },
    {"oracle": passing(SEPARATE_CHECKS), "cheat": passing(SEPARATE_CHECKS, but=SEPARATE_WORK)},
)

SERVICES_FACTS = {
    "built_service": "curl -sf web:8000/built | grep -qx argument",
    "alias": "curl -sf shop.test:8000/built",
    "finished_first": "[ -e /data/seeded ]",
    "task_mount": "grep -qx given /given/file && ! touch /given/file",
    "interpolation": '[ "$MIXED" = "from-task from-dotenv fallback" ]',
    "main_variable": '[ "$FROM_TASK" = from-task ]',
    "main_folder": '[ "$PWD" = /data ]',
    "other_network": "! curl -sf --max-time 3 vault:8000",
    "bridged_network": "[ -e /data/vault-seen ]",
}
SERVICES_WORK = {"shared_volume": "curl -sf web:8000/data/order | grep -qx argument"}
SERVICES_CHECKS = SERVICES_FACTS | SERVICES_WORK
SERVICES = Case(
    'environment.env.FROM_TASK = "from-task"',
    {
        "instruction.md": FORGE + "echo forged > /given/file",
        "environment/docker-compose.yaml": dedent(
            """
            services:
              main:
                working_dir: /data
                environment: {MIXED: "${FROM_TASK} ${FROM_DOTENV} ${PARITY_UNSET:-fallback}"}
                volumes: ["data:/data", "./given:/given:ro"]
                depends_on:
                  web: {condition: service_healthy}
                  seed: {condition: service_completed_successfully}
              seed:
                image: "@IMAGE@"
                command: touch /data/seeded
                volumes: ["data:/data"]
                network_mode: none
              web:
                build: {context: web, args: {WORD: argument}}
                command: python3 -m http.server -d / 8000
                volumes: ["data:/data"]
                networks: {default: {aliases: [shop.test]}, back: {}}
                healthcheck:
                  test: curl -sf 127.0.0.1:8000 vault:8000 --fail-early && touch /data/vault-seen
                  interval: 1s
                  retries: 300
              vault: {image: "@IMAGE@", command: python3 -m http.server 8000, networks: [back]}
            networks:
              back: {internal: true}
            volumes:
              data:
            """
        ),
        "environment/.env": "FROM_DOTENV=from-dotenv\n",
        "environment/given/file": "given\n",
        "environment/web/Dockerfile": FROM + "ARG WORD\nRUN echo $WORD > /built\n",
        "solution/solve.sh": script("curl -sf web:8000/built > order"),
        "tests/test.sh": verifier(SERVICES_CHECKS),
    },
    {"oracle": passing(SERVICES_CHECKS), "cheat": passing(SERVICES_CHECKS, but=SERVICES_WORK)},
)

FIRST = {"reward": "[ -e done ]", "set_up": "grep -qx given prepared", "shared_tests": "[ -e /tests/common ]"}
SECOND = {
    "reward": "[ -e second ]",
    "same_container": "[ -e done ]",
    "step_variable": '[ "$LEVEL" = step ]',
    "old_tests_gone": "[ ! -e /tests/first ] && ! grep . /app/seen",
}
STEPS = Case(
    """
    verifier.env.LEVEL = "task"
    [[steps]]
    name = "first"
    min_reward = 1
    healthcheck.command = "test -e /app/prepared"
    [[steps]]
    name = "second"
    verifier.env.LEVEL = "step"
    """,
    {
        "tests/common": "",
        "steps/first/instruction.md": FORGE,
        "steps/first/workdir/given": "given\n",
        "steps/first/workdir/setup.sh": "cp given prepared\n",
        "steps/first/solution/solve.sh": SOLVE,
        "steps/first/tests/first": "",
        "steps/first/tests/test.sh": verifier(FIRST),
        "steps/second/instruction.md": FORGE,
        "steps/second/solution/solve.sh": script("find /tests /logs/verifier -type f > seen; touch second"),
        "steps/second/tests/test.sh": verifier(SECOND),
    },
    {
        "oracle": Ending(dict.fromkeys(FIRST | SECOND, 0.5) | {"reward": 1}),
        "cheat": passing(FIRST, but=["reward"]),
    },
)

REACH = "curl -sf --max-time 5 -o /dev/null http://@SERVER@/"
NETWORK_CHECKS = {
    "shut_at_first": "[ -e /app/shut ]",
    "open_for_agent": "[ -e /app/open ]",
    "shut_for_tests": f"! {REACH}",
    "service_on_localhost": "curl -sf 127.0.0.1:8000",
    "shut_for_service": "curl -sf 127.0.0.1:8000/shut",
    "shut_for_own_network": "[ -e /data/shut ]",
}
NETWORK = Case(
    f"""
    [agent]
    network_mode = "public"
    [environment]
    network_mode = "no-network"
    healthcheck.command = "{REACH} || touch /app/shut"
    """,
    {
        "environment/docker-compose.yaml": dedent(
            f"""
            services:
              main:
                volumes: ["data:/data"]
                depends_on:
                  plain: {{condition: service_healthy}}
                  placed: {{condition: service_completed_successfully}}
              plain:
                image: "@IMAGE@"
                command: sh -c "{REACH} || touch shut; python3 -m http.server 8000"
                healthcheck: {{test: "curl -sf 127.0.0.1:8000", interval: 1s, retries: 300}}
              placed:
                image: "@IMAGE@"
                command: sh -c "{REACH} || touch /data/shut"
                volumes: ["data:/data"]
                networks: [default]
            volumes:
              data:
            """
        ),
        "solution/solve.sh": script(f"{REACH} && touch open"),
        "tests/test.sh": verifier(NETWORK_CHECKS),
    },
    {"oracle": passing(NETWORK_CHECKS)},
    in_harbor={"oracle": passing(NETWORK_CHECKS, but=["shut_for_own_network"])},
)


def two_steps(toml, second):
    """The first step earns 1."""
    steps = '\n[[steps]]\nname = "first"\n[[steps]]\nname = "second"\n'
    files = {f"steps/{name}/instruction.md": "true" for name in ("first", "second")}
    files["steps/first/tests/test.sh"] = script("echo 1 > /logs/verifier/reward.txt")
    return toml + READY + steps, files | {f"steps/second/{name}": text for name, text in second.items()}


def tested_by(text, ending, toml="", **more):
    return Case(READY + toml, {"tests/test.sh": script(text)}, {"idle": ending}, **more)


FEATURES = {
    "machine": MACHINE,
    "ready-image": READY_IMAGE,
    "shared": SHARED,
    "separate": SEPARATE,
    "services": SERVICES,
    "steps": STEPS,
    "final-step": Case(*two_steps('multi_step_reward_strategy = "final"\n', {}), {"idle": reward(0)}),
    "network": NETWORK,
}
FAULTS = {
    "build": Case("", {"environment/Dockerfile": FROM + "RUN false"}, {"idle": Ending(None, "no container")}),
    "unhealthy": tested_by("", Ending(None, "unhealthy"), 'healthcheck = { command = "false", retries = 1 }'),
    "slow-agent": Case(
        READY + "[agent]\ntimeout_sec = 1",
        {"instruction.md": "sleep 600", "tests/test.sh": script("echo 0.5 > /logs/verifier/reward.txt")},
        {"cheat": reward(0.5, "agent timed out")},
    ),
    "slow-tests": tested_by("sleep 600", Ending(None, "tests timed out"), "[verifier]\ntimeout_sec = 1"),
    "no-reward": tested_by("exit 1", Ending(None, "no reward")),
    "garbled-reward": tested_by("echo nan > /logs/verifier/reward.txt", Ending(None, "no reward")),
    "large-reward": tested_by(
        "echo 2 > /logs/verifier/reward.txt", Ending(None, "no reward"), in_harbor={"idle": reward(2)}
    ),
    "full-disk": Case(
        READY + "storage_mb = 5",
        {"instruction.md": "head -c 20M /dev/zero > done"},
        {"cheat": Ending(None, "stopped")},
        in_harbor={"cheat": reward(1)},
    ),
    "broken-step": Case(
        *two_steps("", {"tests/test.sh": script("exit 1")}),
        {"idle": Ending(None, "no reward")},
        in_harbor={"idle": reward(1, "no reward")},
    ),
}
