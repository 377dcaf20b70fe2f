"""What a file of an app is, by its name or content: a secret, a cache, source, or a list of dependencies."""

import re
from functools import cache
from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec

from meta_harness.core.config.task import AppConfig
from meta_harness.errors import InputError

_GENERATED = """
    .git .hg .svn .jj node_modules __pycache__ *.pyc .venv .tox .nox .direnv .cache .*_cache .hypothesis
    .ipynb_checkpoints .DS_Store .terraform .next .turbo .coverage *.orig *.rej *.swp *~
"""
_SECRET = """
    .env .env.* .env-* .env_* .envrc *.env .flaskenv .dev.vars .netrc _netrc .npmrc .yarnrc.yml .pypirc
    .pgpass .my.cnf .htpasswd .git-credentials .dockercfg .s3cfg .boto .vault-token .*_history .secrets
    .ssh .aws .azure .gnupg .kube .docker kubeconfig id_rsa id_dsa id_ecdsa id_ed25519 id_*_sk
    .pip pip.conf .yarnrc .composer .gem .m2 **/.bundle/config .terraformrc .terraform.d .sentryclirc
    .databrickscfg .modal.toml .pg_service.conf .authinfo .gitconfig .wgetrc .curlrc .rclone.conf rclone.conf
    **/.config/gh **/.config/gcloud **/.claude/settings.local.json
    *.key *.p12 *.pfx *.p8 *.ppk *.jks *.keystore *.kdbx *.keytab *.tfstate *.tfstate.* *.tfvars *.secret
"""
# A folder or module of such a name is often code that reads secrets, and holds none.
_SECRET_DATA = re.compile(
    r"(?:^|/)(?:secrets/(?:.*/)?[^/.]*|(?:[^/.]*[_-])?(?:secrets?|credentials?|api[_-]?keys?)(?:\.\w+)?"
    r"|client_secret[^/]*|service[_-]?account[^/.]*|token|openai[_-]?key|anthropic[_-]?key)"
    r"(?:\.(?:json|ya?ml|toml|ini|cfg|conf|txt|properties|pickle))?(?<!\.py)$",
    re.IGNORECASE,
)
# Each begins with a fixed text, which `re` looks for many times faster than for alternatives.
_KEYS = [
    re.compile(form)
    for form in (
        rb"PRIVATE KEY(?: BLOCK)?-----(?:[\s\"'+,]|\\[rn]|[\w-]+: [^\n]*\n)*([A-Za-z0-9+/]{40,})",
        rb"sk-(?<![A-Za-z0-9]sk-)([\w-]{32,})",
        rb"k_live_(\w{20,})",
        rb"gh[pousr]_(\w{36,})",
        rb"github_pat_(\w{40,})",
        rb"glpat-([\w-]{20,})",
        rb"xox[abprs]-([\w-]{30,})",
        rb"hf_([A-Za-z]{34})\b",
        rb"gsk_(\w{40,})",
        rb"xai-(\w{60,})",
        rb"pplx-(\w{40,})",
        rb"AIza(?<![\w+/]AIza)([\w-]{35})(?![\w+/-])",
        rb"AKIA(?<![\w+/]AKIA)([A-Z2-7]{16})(?![\w+/])",
    )
]
_PLACEHOLDER = re.compile(rb"(?i)example|your|xxxx|fake|dummy|abcdef|12345|placeholder|^(?:[a-z]+[_-]){4}")
_SOURCE = """
    *.py *.js *.mjs *.cjs *.jsx *.ts *.mts *.cts *.tsx *.go *.rs *.rb *.java *.kt *.scala *.cs *.php *.swift
    *.c *.h *.cc *.cpp *.hpp *.ex *.exs *.lua *.pl *.r *.jl *.sh *.sql
    *.md *.txt *.prompt *.prompty *.baml *.j2 *.jinja *.jinja2 *.tmpl *.tpl *.hbs *.mustache *.liquid
    *.yaml *.yml
"""
_NOT_SOURCE = """
    .* test/ tests/ __tests__/ spec/ e2e/ evals/ fixtures/ testdata/ test_*.py *_test.* tests.py *.test.*
    *.spec.* *_spec.rb conftest.py noxfile.py data/ datasets/ docs/ dist/ build/ vendor/ *.min.js
    readme* changelog* contributing* license* licence* notice* code_of_conduct* docker-compose* compose.y*ml
"""
_PROMPTS = "**/prompts/** **/prompt/** *prompt*.json *prompt*.toml *prompt*.xml"
_DEPENDENCIES = """
    pyproject.toml setup.py setup.cfg *requirements*.txt *requirements*.in **/requirements/*.txt
    constraints*.txt pipfile *.lock pylock*.toml uv.toml .python-version environment.y*ml package.json
    package-lock.json npm-shrinkwrap.json pnpm-*.yaml bun.lockb go.mod go.sum cargo.toml gemfile
    composer.json pom.xml build.gradle* *.csproj dockerfile*
"""

CACHE, _SECRETS, _EXCLUDED = "environments and caches", "secrets", "in `[app] exclude`"
"""Reasons for leaving a file out, as the user is told them."""


def is_editable(app: AppConfig, path: str) -> bool:
    """Whether a proposal may change, add or delete this file of the tree."""
    if app.prompt:
        return path == prompt_path(app)
    if reason_by_name(app, path) or _is(_DEPENDENCIES, path):
        return False
    return is_source(path) if app.editable is None else _spec(app.editable).match_file(path)


def is_source(path: str) -> bool:
    """Whether it is source or a prompt by its name, and no test, document, data or dotfile."""
    return (_is(_SOURCE, path) or _is(_PROMPTS, path)) and not _is(_NOT_SOURCE, path)


@cache
def _spec(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(pattern.removeprefix("./") for pattern in patterns)
    except ValueError as error:
        raise InputError(f"Mend the patterns under [app]: {error}.") from None


@cache
def _pattern(patterns: str) -> re.Pattern[str]:
    """Several patterns in the syntax of .gitignore as one expression, which is far quicker to match."""
    forms = (each.regex.pattern for each in _spec(tuple(patterns.split())).patterns if each.regex)
    return re.compile("|".join(re.sub(r"\(\?P<\w+>", "(?:", form) for form in forms), re.IGNORECASE)


def _is(patterns: str, path: str) -> bool:
    return _pattern(patterns).search(path) is not None


def prompt_path(app: AppConfig) -> str:
    return PurePosixPath(app.prompt or "").as_posix()


def reason_by_name(app: AppConfig, path: str) -> str | None:
    """Why a path is left out whatever it holds. A folder's ends with `/`."""
    if _is(_GENERATED, path):
        return CACHE
    if _is_secret(path):
        return _SECRETS
    return _EXCLUDED if _spec(app.exclude).match_file(path) else None


def is_private(path: str) -> bool:
    """Whether by its name it holds secrets, or is a cache. A folder's path ends with `/`."""
    return _is(_GENERATED, path) or _is_secret(path)


def _is_secret(path: str) -> bool:
    return _is(_SECRET, path) or bool(
        _SECRET_DATA.search(path) and not (path.endswith("/") or _is_code(path))
    )


def _is_code(path: str) -> bool:
    return _is(_SOURCE, path) and not path.lower().endswith((".txt", ".yaml", ".yml"))


def line_with_key(data: bytes) -> int | None:
    for found in (found for form in _KEYS for found in form.finditer(data)):
        if len(set(found[1])) > 8 and not _PLACEHOLDER.search(found[1][:60]):
            return data.count(b"\n", 0, found.start()) + 1
    return None
